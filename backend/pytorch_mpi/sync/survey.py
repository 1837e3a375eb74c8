"""Reads a host's manifest and files, and keeps that manifest up to date."""

# ruff: noqa: PTH118

import os
import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from pytorch_mpi.agent.files import manifest
from pytorch_mpi.agent.files.manifest import FOLDER_DIGEST, NO_STAMP, UNKNOWN, Entry
from pytorch_mpi.errors import CommandError
from pytorch_mpi.sync import git
from pytorch_mpi.sync.files import Tree, is_within, parent_of, parents_within
from pytorch_mpi.sync.originals import Original, Originals
from pytorch_mpi.sync.shell import Shell, each, words

_FACTS = r"%p\0%y%Y\0%m\0%D\0%s:%i:%T@:%C@\0%l\0"
_FOLDERS_FACTS = r"%p\0d\0\0%D\0\0\0"
_B2SUM = f"b2sum --length={8 * manifest.DIGEST_BYTES}"
# Of a file that has not been read, or cannot be.
UNREAD = "unread"
# Of a pipe, a socket or a device.
SPECIAL = "special"


class Seen(NamedTuple):
    digest: str
    stamp: str
    mode: int
    device: str
    # Only of a link to a folder.
    target: str = ""

    @property
    def size(self) -> int:
        return 0 if self.stamp == NO_STAMP else int(self.stamp.partition(":")[0])


class Survey(NamedTuple):
    # What lies directly in the folders that the launcher has, or that the manifest lists.
    found: dict[str, Seen]
    # The folders where another file system may begin, the root among them.
    mounts: set[str]
    # The digest of all that the host said about those files.
    fingerprint: str


class Manifest:
    """The part of a host's manifest that is about one tree. The host must be locked."""

    def __init__(self, shell: Shell, tree: Tree) -> None:
        self._shell = shell
        pattern = shlex.quote(f"\t{tree.root}")
        said = shell.run(
            '[ -s "$list" ] || exit 0; head -zn1 "$list"; '
            f'grep -zaFe {pattern} "$list" || [ $? = 1 ]'
        )
        header, *records = said.split("\0")
        if header not in ("", manifest.HEADER):
            raise CommandError(
                "its list of synced files is damaged, or was written by a later pytorch-mpi",
                f"Upgrade pytorch-mpi here, or remove ~/{manifest.FOLDER} there.",
            )
        self.entries = {p: e for p, e in manifest.parse(records).items() if tree.covers(p)}

    def save(self, entries: dict[str, Entry]) -> None:
        """Replace this part, all at once or not at all."""
        old = self.entries
        records = [manifest.format_record(p, e) for p, e in entries.items() if old.get(p) != e]
        records += [f"gone\t{path}" for path in old.keys() - entries.keys()]
        if records:
            # Of the records for one path, sort keeps the first.
            self._shell.run(f"""
                trap 'rm -f "$list".changes "$list".new' EXIT
                printf '%s\\0' {words([manifest.HEADER, *records])} | cat >"$list".changes
                touch "$list"
                sort -zsu -t '\t' -k2 -o "$list".changes "$list".changes "$list"
                sed -z '/^gone\t/d' "$list".changes >"$list".new
                sync "$list".new
                mv "$list".new "$list"
            """)
        self.entries = entries


def take(
    shell: Shell, tree: Tree, wanted: Mapping[str, Original], entries: Mapping[str, Entry]
) -> Survey:
    """Only the files that are wanted or listed are read, and only if their stamps have changed."""
    root = str(tree.root)
    folders = {path for path, original in wanted.items() if original.digest == FOLDER_DIGEST}
    listed = {path for path, entry in entries.items() if FOLDER_DIGEST in entry.origins}
    # What was named, or collected, may lie deep in a folder that git ignores.
    for parent in {parent_of(path) for path in entries if path != root} - folders:
        listed.update(parents_within(f"{parent}/.", root))
    listing = shell.run(_listing(folders | listed))
    seen = _parse(listing)
    if f"{root}/" not in seen:
        # This fails, and says why.
        shell.run(f"mkdir -p {shlex.quote(root)}; ls {shlex.quote(root)}")
        return Survey({root: Seen(FOLDER_DIGEST, NO_STAMP, 0, "")}, {root}, "")
    seen[root] = seen[f"{root}/"]
    entered, mounts = {root}, {root}
    for folder in sorted((folders | listed) - {root}):
        if parent_of(folder) not in entered or not (there := seen.get(folder)):
            continue
        inside = seen.get(f"{folder}/", there)
        is_ours = folder in folders or (folder not in wanted and tree.has(folder))
        may_be_moved = is_ours and not tree.is_of_packages(folder)
        if may_be_moved and _is_moved_folder(folder, there, entries.get(folder), root):
            seen[folder] = inside
            mounts.add(folder)
        if seen[folder].digest == FOLDER_DIGEST:
            entered.add(folder)
            if inside.device != seen[parent_of(folder)].device:
                mounts.add(folder)
    found = {p: s for p, s in seen.items() if parent_of(p) in entered and p[-1] != "/"}
    found[root] = seen[root]

    found = recall(found, entries)
    unread = {
        p: s for p, s in found.items() if s.digest == UNREAD and (p in entries or p in wanted)
    }
    return Survey(found | read(shell, unread), mounts, manifest.digest_text(listing))


def recall(files: Mapping[str, Seen], entries: Mapping[str, Entry]) -> dict[str, Seen]:
    """Return the same, with the manifest's digests for the files whose stamps have not changed."""
    known = dict(files)
    for path, there in files.items():
        if there.digest == UNREAD and (entry := entries.get(path)) and entry.stamp == there.stamp:
            known[path] = Seen(entry.digest, *there[1:])
    return known


def receipt(originals: Originals, survey: Survey) -> str:
    """For a host that equals the launcher. It is kept as the stamp of the root."""
    return f"{originals.fingerprint}:{survey.fingerprint}"


def has_receipt(shell: Shell, originals: Originals) -> bool:
    """Whether neither side has changed since they were equal.

    The host works that out, so that the launcher need not go through each host's files in turn.
    """
    return bool(
        shell.run(f"""
            [ "$(head -zn1 "$list" | tr -d '\\0')" = '{manifest.HEADER}' ] || exit 0
            grep -qaF {originals.fingerprint}: "$list" || exit 0
            now=$({_listing(originals.folders)} | {_B2SUM})
            if grep -qaF "{originals.fingerprint}:${{now%% *}} " "$list"; then echo yes; fi
        """)
    )


def _is_moved_folder(path: str, there: Seen, entry: Entry | None, root: str) -> bool:
    """Whether the host keeps this folder elsewhere, as on a larger disk, behind a link."""
    if not there.target or (entry and there.digest in entry.origins):
        return False
    return not is_within(os.path.normpath(os.path.join(parent_of(path), there.target)), root)


def of_unknown_origin(
    shell: Shell, tree: Tree, survey: Survey, entries: Mapping[str, Entry]
) -> dict[str, Entry]:
    """Return entries for what a folder holds at the first sync, unless git ignores it.

    Nobody can tell whether the host wrote such a file, or whether it is an old copy.
    """

    def not_ignored(files: Mapping[str, Seen]) -> dict[str, Seen]:
        left_out = ignored(tree, {p: s.digest for p, s in files.items()})
        return {path: there for path, there in files.items() if path not in left_out}

    def is_new(path: str) -> bool:
        return path not in entries and parent_of(path) not in entries and tree.covers(path)

    found = {p: s for p, s in survey.found.items() if is_new(p) and p != str(tree.root)}
    sent = {f"{tree.root}/{name}" for name in tree.files}
    sent.update(*(parents_within(path, str(tree.root)) for path in list(sent)))
    others = not_ignored({p: s for p, s in found.items() if p not in sent})
    folders = [path for path, there in others.items() if there.digest == FOLDER_DIGEST]
    deeper = scan(shell, folders, "-name .git -prune -o")
    others |= not_ignored({path: there for path, there in deeper.items() if is_new(path)})
    others = read(shell, others)
    files = {p: s for p, s in found.items() if p in sent} | others
    files = {path: there for path, there in files.items() if there.digest != FOLDER_DIGEST}
    leading = {folder for path in files for folder in parents_within(path, str(tree.root))}
    files |= {path: others[path] for path in leading & others.keys()}
    return {path: Entry(s.stamp, s.digest, {s.digest: UNKNOWN}) for path, s in files.items()}


def ignored(tree: Tree, digests: Mapping[str, str]) -> set[str]:
    start = len(str(tree.root)) + 1
    paths = {p[start:] + "/" * (digest == FOLDER_DIGEST): p for p, digest in digests.items()}
    return {paths[name] for name in git.ignored(tree.root, paths)}


def scan(shell: Shell, paths: Iterable[str], options: str = "") -> dict[str, Seen]:
    """What is missing or cannot be looked at is left out."""
    return _parse(shell.run(_finding(paths, options)))


def find_closed(shell: Shell, folder: str) -> list[str]:
    """Return the folders within it that the user may not look into."""
    closed = r"-type d ! \( -readable -executable \) -print0 -prune"
    return shell.run(f"find {shlex.quote(folder)} {closed} 2>/dev/null || :").split("\0")[:-1]


def _listing(folders: Iterable[str]) -> str:
    return _finding((f"{folder}/" for folder in sorted(folders)), "-maxdepth 1")


def _finding(paths: Iterable[str], options: str) -> str:
    printing = f'-type d -printf "{_FOLDERS_FACTS}" -o -printf "{_FACTS}"'
    return each(paths, f"""sh -c 'find "$@" {options} {printing} 2>/dev/null || :' sh""")


def _parse(listing: str) -> dict[str, Seen]:
    fields = iter(listing.split("\0"))
    seen = {}
    for path, kinds, mode, device, stamp, target in zip(*[fields] * 6, strict=False):
        if kinds[0] == "f":
            seen[path] = Seen(UNREAD, stamp, int(mode, 8), device)
        elif kinds[0] == "l":
            digest = manifest.digest_link(target)
            seen[path] = Seen(digest, NO_STAMP, 0, device, target if kinds == "ld" else "")
        else:
            seen[path] = Seen(FOLDER_DIGEST if kinds[0] == "d" else SPECIAL, NO_STAMP, 0, device)
    return seen


def read(shell: Shell, files: Mapping[str, Seen]) -> dict[str, Seen]:
    """Return the same, with the digests of the regular files filled in."""
    unread: Collection[str] = [path for path, there in files.items() if there.digest == UNREAD]
    if not unread:
        return dict(files)
    seconds = manifest.seconds_to_settle(files[path].stamp for path in unread)
    command = f"{_B2SUM} --zero --"
    said = shell.run(f"sleep {seconds}; {each(unread, command)} || :")
    done = dict(files) | {path: files[path]._replace(stamp=NO_STAMP) for path in unread}
    for line in said.split("\0")[:-1]:
        digest, _, path = line.partition("  ")
        done[path] = files[path]._replace(digest=digest)
    return done
