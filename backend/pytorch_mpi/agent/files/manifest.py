"""The list that each host keeps of what sync has put there.

It is a series of records that end in NUL, sorted by path. The first is HEADER. Each other one is

    STAMP DIGEST [ORIGIN:DIGEST]...<tab>ABSOLUTE PATH

STAMP holds the file's size, times and inode, and the file has the first DIGEST for as long as it
has that stamp. The rest are the versions that sync knows of. There are two while a file is being
replaced, so that either is recognised after a crash.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

HEADER = "pytorch-mpi manifest 1\t"
# Below the home folder. XDG_CACHE_HOME is not used, since it differs between ssh and a login.
FOLDER = ".cache/pytorch-mpi/sync"
DIGEST_BYTES = 16
FOLDER_DIGEST = "folder"
# Of links, and of folders other than a root, which are never read.
NO_STAMP = "-"
BYTECODE = "__pycache__"
# Sync's own files within a folder start with this.
OWN_PREFIX = ".pytorch-mpi-"
# Of the empty files by which machines find out that they share a folder.
MARK_PREFIX = f"{OWN_PREFIX}mark-"
# These stay where they are.
_KEYS = ("/.ssh/", "/.git/")

# The origins. Sync has sent these bytes, has found them equal to the launcher's, or has found them
# there at its first visit and cannot tell who wrote them.
SENT, EQUAL, UNKNOWN = "sent", "equal", "unknown"

State = Literal["synced", "changed", "unknown", "unlisted"]


class Entry(NamedTuple):
    stamp: str
    digest: str
    # By digest.
    origins: dict[str, str]


def states(paths: Sequence[str], on_read: Callable[[], None] = lambda: None) -> list[State]:
    """Say how this host came by its copy of each absolute path.

    synced: it is as sync left it. changed: it has been changed or removed here since. unknown: it
    was here before the first sync, and has not changed since. unlisted: sync never put it here.
    """
    try:
        # Hosts may share their home folder.
        data = Path.home().joinpath(FOLDER, f"{os.uname().nodename}.manifest").read_bytes()
    except (OSError, RuntimeError):
        data = b""
    header, *records = os.fsdecode(data).split("\0")
    names = [(os.path.realpath(path), os.path.normpath(path)) for path in paths]
    asked = {name for pair in names for name in pair}
    entries = parse(r for r in records if header == HEADER and r.partition("\t")[2] in asked)
    listed = (next((name for name in pair if name in entries), "") for pair in names)
    return [_state(path, entries, on_read) for path in listed]


def _state(path: str, entries: dict[str, Entry], on_read: Callable[[], None]) -> State:
    if path not in entries or not entries[path].origins:
        return "unlisted"
    origin = entries[path].origins.get(digest_entry(path, on_read) or "")
    return "changed" if origin is None else "unknown" if origin == UNKNOWN else "synced"


def is_copied(inner: str) -> bool:
    """Whether sync and collect take this path, which begins with a slash after its folder's."""
    return not any(part in f"{inner}/" for part in (f"/{OWN_PREFIX}", f"/{BYTECODE}/", *_KEYS))


def parse(records: Iterable[str]) -> dict[str, Entry]:
    entries = {}
    for record in records:
        facts, _, path = record.partition("\t")
        if " " not in facts:
            continue  # A file whose record is damaged counts as the host's own.
        stamp, digest, *versions = facts.split(" ")
        origins = {}
        for version in versions:
            origin, _, known = version.partition(":")
            origins[known] = origin
        entries[path] = Entry(stamp, digest, origins)
    return entries


def format_record(path: str, entry: Entry) -> str:
    versions = "".join(f" {origin}:{digest}" for digest, origin in entry.origins.items())
    return f"{entry.stamp} {entry.digest}{versions}\t{path}"


def digest_file(path: str | Path, on_read: Callable[[], None] = lambda: None) -> str:
    """The same as `b2sum` gives, which every host has."""
    digest = hashlib.blake2b(digest_size=DIGEST_BYTES)
    with Path(path).open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            digest.update(block)
            on_read()
    return digest.hexdigest()


def digest_entry(path: str, on_read: Callable[[], None] = lambda: None) -> str | None:
    """Of a file or a link. Return None for all else, and for what cannot be read."""
    with suppress(OSError):
        if Path(path).is_symlink():
            # pathlib would tidy the target.
            return digest_link(os.readlink(path))  # noqa: PTH115
        if Path(path).is_file():
            return digest_file(path, on_read)
    return None


def digest_link(target: str) -> str:
    return f"link-{digest_text(target)}"


def digest_text(text: str | bytes) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=DIGEST_BYTES).hexdigest()


def seconds_to_settle(stamps: Iterable[str]) -> float:
    """How long to wait between taking files' stamps and reading them.

    An edit within one tick of the file system's clock leaves a stamp as it is. Once that tick has
    passed, every edit is either in what is read, or changes the stamp. No clock has to be right.
    """
    # A stamp ends with the time of the last change. Some file systems count in one or two seconds.
    return 2.02 if any(stamp.rstrip("0").endswith(".") for stamp in stamps) else 0.02
