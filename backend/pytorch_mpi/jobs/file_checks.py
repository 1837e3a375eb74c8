"""Checks that every host has the launcher's version of the program."""

import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.agent.files import inventory
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.node import Node, ask
from pytorch_mpi.cluster.records import OwnFile
from pytorch_mpi.findings import Finding, sanitize, some
from pytorch_mpi.jobs.program import Program

_MOST_FILES_NAMED = 5
_SAY_EVERY_SECONDS = 10


class Differences(NamedTuple):
    """Between one host and the launcher."""

    # The host lacks these, or has another version.
    outdated: list[str]
    stale_settings: list[str]
    # Only the host has these.
    extra: list[str]
    # Settings and compiled files that the host itself has written.
    own: list[str]
    # Often only rank 0 reads or writes these.
    missing_settings: list[str]


class Comparison(NamedTuple):
    hosts: dict[Node, Differences]
    # All that the launcher has.
    settings: list[str]


def copy_command(path: Path, host: Host) -> str:
    """Return an rsync command that puts `path` at the same place on `host`."""
    port = ["-e", f"ssh -p {host.port}"] if host.port else []
    options = ["-aRI", "--no-implied-dirs", "--exclude=.ssh", *port]
    return shlex.join(["rsync", *options, os.path.normpath(path), f"{host.login}:/"])


def find_missing(
    nodes: Sequence[Node], folder: str, script: str | None, is_shared: Callable[[str], bool]
) -> Iterator[Finding]:
    script = None if script and is_shared(script) else script
    for node in nodes:
        # A folder that is there already may be a home, whose other files must stay as they are.
        lacking = Path(folder, script) if script and node.machine.has_folder else Path(folder)
        copy = f"Add --sync, or copy it there, as with `{copy_command(lacking, node.host)}`."
        if not (node.machine.has_folder or is_shared(folder)):
            yield Finding(node.name, "files", f"it has no folder {folder}", copy)
        elif script and not node.machine.has_script:
            yield Finding(node.name, "files", f"it has no {script}", copy)


def saying_who_reads(say: Callable[[str], None]) -> Callable[[Node], None]:
    said_at = -float("inf")

    def on_working(node: Node) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= _SAY_EVERY_SECONDS:
            said_at = time.monotonic()
            say(f"comparing the program's files between the hosts; {node.name} is still reading")

    return on_working


def compare(
    launcher: Node,
    others: Sequence[Node],
    program: Program,
    search_path: Sequence[str],
    on_working: Callable[[Node], None],
    is_left_out: Callable[[str], bool] = lambda _: False,
) -> Comparison:
    call = inventory.find_files(program.command, program.script, str(Path.cwd()), search_path)
    found = {
        node: {name: own for name, own in files.items() if not is_left_out(name)}
        for node, files in ask(dict.fromkeys([launcher, *others], call), on_working).items()
    }
    # A host may well have a file that only another host's version of the program leads to.
    names = {name for files in found.values() for name in files}
    unseen = {node: inventory.digest(sorted(names - files.keys())) for node, files in found.items()}
    digests = {
        node: more | {name: own.digest for name, own in found[node].items()}
        for node, more in ask(unseen, on_working).items()
    }

    differing = {
        node: _differing(found[launcher], found[node], digests[launcher], digests[node])
        for node in others
    }

    def is_likely_own(name: str, own: OwnFile) -> bool:
        """A build copies its products into place, and a job may do so with its output."""
        return own.kind == "compiled" or (name.endswith(".json") and not digests[launcher][name])

    settings = {
        node: inventory.find_written_here(
            {name: is_likely_own(name, own) for name, own in files.items() if own.kind != "code"}
        )
        for node, files in differing.items()
    }
    hosts = {
        node: _sort(differing[node], digests[launcher], digests[node], written)
        for node, written in ask(settings, on_working).items()
    }
    return Comparison(hosts, [n for n, own in found[launcher].items() if own.kind == "settings"])


def report(launcher: Node, node: Node, files: Differences, is_synced: bool) -> Iterator[Finding]:
    for names in filter(None, (files.outdated, files.stale_settings)):
        copy = copy_command(Path(names[0]), node.host)
        remedy = f"Add --sync, or copy each there, as with `{copy}`."
        if is_synced:
            remedy = (
                "It is ignored, outside this folder, or was changed on either host. Use "
                f"`pytorch-mpi sync --overwrite`, or copy each there, as with `{copy}`."
            )
        if names is files.stale_settings:
            remedy += " If the job only writes it, delete it there."
        cause = f"it does not have {launcher.name}'s version of {_some(names)}"
        yield Finding(node.name, "files", cause, remedy)
    if files.extra:
        remedy = "Move each away there, or copy it here if the program needs it."
        remedy += "" if is_synced else " --sync removes what an earlier sync has sent."
        cause = f"it has {_some(files.extra)}, which {launcher.name} does not"
        yield Finding(node.name, "files", cause, remedy)
    if files.own:
        remedy = f"Its ranks will use that. `pytorch-mpi sync --overwrite` sends {launcher.name}'s."
        cause = f"it has its own version of {_some(files.own)}"
        yield Finding(node.name, "files", cause, remedy, "warning")
    if names := files.missing_settings:
        copy = copy_command(Path(names[0]), node.host)
        remedy = f"If its ranks read it, copy it there, as with `{copy}`."
        yield Finding(node.name, "files", f"it has no {_some(names)}", remedy, "warning")


def _differing(
    found_here: Mapping[str, OwnFile],
    found_there: Mapping[str, OwnFile],
    ours: Mapping[str, str | None],
    theirs: Mapping[str, str | None],
) -> dict[str, OwnFile]:
    # Another kind of board has its own build, under a name that says which kind.
    compiled_there = {_stem(name) for name, own in found_there.items() if own.kind == "compiled"}

    def matters(name: str, own: OwnFile) -> bool:
        if own.kind == "settings":
            # JSON that only the launcher has is mostly what rank 0 wrote in an earlier job.
            return bool(theirs[name]) or not name.endswith(".json")
        if own.kind == "compiled" and not theirs[name] and _stem(name) in compiled_there:
            return False
        return own.is_certain or bool(ours[name] and theirs[name])

    return {
        name: own
        for name, own in sorted([*found_here.items(), *found_there.items()])
        if ours[name] != theirs[name] and matters(name, own)
    }


def _sort(
    files: Mapping[str, OwnFile],
    ours: Mapping[str, str | None],
    theirs: Mapping[str, str | None],
    written_there: Sequence[str],
) -> Differences:
    found = Differences([], [], [], [], [])
    for name, own in files.items():
        is_settings = own.kind == "settings"
        if is_settings and not theirs[name]:
            found.missing_settings.append(name)
        elif not (theirs[name] and name in written_there):
            lacking = found.stale_settings if is_settings else found.outdated
            (lacking if ours[name] else found.extra).append(name)
        # Settings that only the host has are the output of its ranks.
        elif ours[name] or not is_settings:
            found.own.append(name)
    return found


def _stem(name: str) -> Path:
    return Path(name).with_name(Path(name).name.partition(".")[0] or "_")


def _some(names: Sequence[str]) -> str:
    return some([sanitize(os.path.relpath(name)) for name in names], _MOST_FILES_NAMED)
