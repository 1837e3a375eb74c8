"""Copies the current folder, and on request the environment, to all hosts at once.

    files (what to send) -> remote (what each host is and has) -> rsync

Nothing is deleted, and a file that is newer on a host stays unless the user says otherwise.
"""

import secrets
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.errors import CommandError, excerpt
from pytorch_mpi.findings import Finding
from pytorch_mpi.hosts import Host
from pytorch_mpi.launch import survey
from pytorch_mpi.sync import files, remote, rsync
from pytorch_mpi.sync.files import Tree

# A clock that is further behind could make a host's later change look like an earlier one.
_CLOCK_SLACK_SECONDS = 10
# sshd and a board's disk gain nothing from more.
_HOSTS_AT_ONCE = 32

# It is told a host's name, and the percentage that has been sent.
Progress = Callable[[str, int], None]


class HostResult(NamedTuple):
    host: Host
    # One sentence for each tree.
    summaries: list[str]
    findings: list[Finding]


def copy(
    hosts: Sequence[Host], progress: Progress, *, environment: bool = False, overwrite: bool = False
) -> list[HostResult]:
    others = survey.without_this_machine(hosts)
    if not others:
        return []
    for program in ("rsync", "git"):
        if not shutil.which(program):
            raise CommandError(
                f"copying to the hosts needs {program} on this machine",
                f"Install it, as with `sudo apt install {program}`.",
            )
    trees = [files.of_environment()] if environment else []
    trees.append(files.of_folder(Path.cwd()))
    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
        with _marking(trees) as mark:
            own = pool.submit(remote.describe, None, trees, mark)
            found = list(pool.map(lambda host: remote.describe(host, trees, mark), others))
            here = own.result()
        if isinstance(here, Finding):
            raise here.as_error()

        def serve(host: Host, there: remote.Description | Finding) -> HostResult:
            if isinstance(there, Finding):
                return HostResult(host, [], [there])
            if environment and there.system != here.system:
                return HostResult(host, [], [_other_system(host, here, there)])
            return _copy_to(host, here, there, trees, progress, overwrite)

        return list(pool.map(serve, others, found))


@contextmanager
def _marking(trees: Sequence[Tree]) -> Iterator[str]:
    """A host that sees this file shares the folder. One that is read-only goes to rsync."""
    name = f".pytorch-mpi-{secrets.token_hex(8)}"
    try:
        for tree in trees:
            with suppress(OSError):
                (tree.root / name).touch()
        yield name
    finally:
        for tree in trees:
            with suppress(OSError):
                (tree.root / name).unlink()


def _other_system(host: Host, here: remote.Description, there: remote.Description) -> Finding:
    install = f"./pixiw run build-all && ./pixiw run mpiforge install {shlex.quote(sys.prefix)}"
    return Finding(
        host.name,
        "system",
        f"it is {there.system}, and the environment is for {here.system}",
        f"In a clone of mpiforge there, run `{install}`. Then sync without --environment.",
    )


def _copy_to(
    host: Host,
    here: remote.Description,
    there: remote.Description,
    trees: Sequence[Tree],
    progress: Progress,
    overwrite: bool,
) -> HostResult:
    result = HostResult(host, [], [])
    is_behind = there.clock_offset < -_CLOCK_SLACK_SECONDS
    existing = "overwrite" if overwrite else "keep" if is_behind else "update"
    try:
        program = "rsync"
        if there.rsync is None and len(there.shared) < len(trees):
            program = remote.lend_rsync(host, here, there)
        for tree in trees:
            if tree.root in there.shared:
                result.summaries.append(f"{tree.root} is on a shared file system")
                continue
            sent = rsync.send(tree, host, program, existing, lambda n: progress(host.name, n))
            result.summaries.append(_summary(tree, sent))
            if sent.kept:
                result.findings.append(_kept(host, sent.kept, there, tree, is_behind))
            if tree.is_environment and (stale := sorted(there.packages - here.packages)):
                result.findings.append(_stale(host, stale))
    except CommandError as error:
        result.findings.append(Finding(host.name, "files", error.cause, error.remedy))
    return result


def _summary(tree: Tree, sent: rsync.Sent) -> str:
    if not sent.files:
        return f"{tree.root} {'got no file' if sent.kept else 'is up to date'}"
    count = f"{sent.files:,} file{'s' * (sent.files > 1)}"
    return f"{tree.root} got {count}, {sent.bytes / 1e6:,.1f} MB"


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(excerpt, names[:3])) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def _kept(
    host: Host, names: Sequence[str], there: remote.Description, tree: Tree, is_behind: bool
) -> Finding:
    again = f"`pytorch-mpi sync{' --environment' * tree.is_environment} --overwrite`"
    if is_behind:
        cause = f"its clock is {-there.clock_offset:,.0f} s behind, so it keeps its {_some(names)}"
        remedy = f"Set its clock, which tells whose file is newer, or use {again}."
    else:
        cause = f"it keeps its own {_some(names)}, which it may have changed later"
        remedy = f"To replace such files, use {again}."
    return Finding(host.name, "files", cause, remedy, "warning")


def _stale(host: Host, packages: Sequence[str]) -> Finding:
    cause = f"its environment also has {_some(packages)}, whose files may hide newer ones"
    remedy = f"Remove {sys.prefix} there, and sync it again."
    return Finding(host.name, "builds", cause, remedy, "warning")
