"""Copies the current folder, and on request the environment, to all hosts at once.

    files (what to send) -> originals (their digests) -> remote (what each host is) -> updating

On each host, updating goes:

    survey (what it has, and its manifest) -> plan -> staging (rsync, and the moves into place)
"""

import functools
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import Finding, has_faults
from pytorch_mpi.jobs import survey
from pytorch_mpi.sync import files, messages, remote
from pytorch_mpi.sync.originals import Originals
from pytorch_mpi.sync.remote import Description
from pytorch_mpi.sync.shell import Processes, Shell
from pytorch_mpi.sync.updating import Update

# sshd and a board's disk gain nothing from more.
_HOSTS_AT_ONCE = 32
_CLOSING_SECONDS = 2

# It is told a host's name, and how far that host is, such as "40%".
Progress = Callable[[str, str], None]


@dataclass(eq=False)
class Visit:
    """To one machine, and what has come of it."""

    host: Host
    shell: Shell
    # Sentences on what was done.
    summaries: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    description: Description = field(init=False)
    # For each tree, who else has the very same folder and serves it.
    served_by: list["Visit | None"] = field(default_factory=list)
    has_failed: bool = False

    def fail(self, cause: str, remedy: str) -> None:
        self.has_failed = True
        self.findings.append(Finding(self.host.name, "files", cause, remedy))


def copy(
    hosts: Sequence[Host],
    progress: Progress,
    *,
    environment: bool = False,
    overwrite: bool = False,
    for_job: bool = False,
) -> list[Visit]:
    """With `for_job`, what would give a job a wrong result is a fault and not only a warning."""
    others = survey.without_this_machine(hosts)
    if not others:
        return []
    for program in ("rsync", "git"):
        if not shutil.which(program):
            raise CommandError(
                f"copying to the hosts needs {program} on this machine",
                f"Install it, as with `sudo apt install {program}`.",
            )
    folder = files.of_folder(Path.cwd())
    with _visiting(others) as (visits, pool):
        # The hosts are logged in to meanwhile.
        trees = [files.of_environment(), folder] if environment else [folder]
        here, *there = visits
        here.description = remote.describe(here.shell)

        def describe(visit: Visit) -> None:
            visit.description = remote.describe(visit.shell)
            if environment and visit.description.system != here.description.system:
                raise _other_system(visit.description, here.description)

        def reading(percentage: int) -> None:
            progress("reading the files here", f"{percentage}%")

        def serve(visit: Visit) -> None:
            shell, name = visit.shell, visit.host.name
            rsync = functools.cache(
                lambda: remote.rsync_command(shell, here.description, visit.description)
            )
            if not all(visit.served_by):
                remote.lock(shell, lambda: progress(name, "waits for another sync"))
            for originals, server in zip(sources, visit.served_by, strict=True):
                if originals and not server:
                    update = Update(shell, visit.description.name, originals, overwrite=overwrite)
                    outcome = update.run(rsync, lambda n: progress(name, f"{n}%"))
                    visit.summaries += messages.summaries(originals.tree, outcome)
                    visit.findings += messages.findings(name, originals, outcome, for_job=for_job)
            # Another sync need not wait for the slowest host.
            shell.close()

        _on_each(pool, there, describe)
        _find_shared([str(tree.root) for tree in trees], visits, pool)
        sources: list[Originals | None] = []
        for index, tree in enumerate(trees):
            servers = [(visit, visit.served_by[index]) for visit in there if not visit.has_failed]
            for visit in (visit for visit, server in servers if server):
                visit.summaries.append(f"{tree.root} is on a shared file system")
            is_needed = any(server is None for _, server in servers)
            sources.append(Originals(tree, reading) if is_needed else None)
        _on_each(pool, there, serve)
    for visit in there:
        for server in visit.served_by:
            if server and has_faults(server.findings) and not visit.has_failed:
                cause = f"it shares a folder with {server.host.name}, whose sync failed"
                visit.fail(cause, "Mend that, and sync again.")
    return there


@contextmanager
def _visiting(hosts: Sequence[Host]) -> Iterator[tuple[list[Visit], Executor]]:
    """The first visit is to this machine."""
    processes, pool = Processes(), ThreadPoolExecutor(_HOSTS_AT_ONCE)
    visits: list[Visit] = []
    try:
        for host in (None, *hosts):
            shell = Shell(host, processes)
            visits.append(Visit(shell.host, shell))
        yield visits, pool
    except BaseException:
        processes.end()
        raise
    finally:
        for visit in visits:
            visit.shell.close()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for visit in visits:
            visit.shell.wait(deadline)
        processes.end()
        pool.shutdown(cancel_futures=True)


def _on_each(pool: Executor, visits: Sequence[Visit], step: Callable[[Visit], object]) -> None:
    """Run a step for those visits that have not failed, all at once."""

    def attempt(visit: Visit) -> None:
        try:
            step(visit)
        except CommandError as error:
            visit.fail(error.cause, error.remedy)
            # Its lock is released, for which another sync may be waiting.
            visit.shell.close()

    list(pool.map(attempt, [visit for visit in visits if not visit.has_failed]))


def _other_system(there: Description, here: Description) -> CommandError:
    install = f"./pixiw run build-all && ./pixiw run mpiforge install {shlex.quote(sys.prefix)}"
    return CommandError(
        f"it is {there.system}, and the environment is for {here.system}",
        f"In a clone of mpiforge there, run `{install}`. Then sync without --environment.",
    )


def _find_shared(roots: Sequence[str], visits: Sequence[Visit], pool: Executor) -> None:
    """Of the machines that share a folder, the first serves it. A read-only one is not noticed."""
    prefix = f"{files.MARK_PREFIX}{secrets.token_hex(8)}-"
    numbers = {visit: number for number, visit in enumerate(visits)}

    def look(visit: Visit) -> None:
        for marks in remote.find_marks(visit.shell, roots, prefix):
            first = min(map(int, marks), default=numbers[visit])
            visit.served_by.append(visits[first] if first < numbers[visit] else None)

    _on_each(pool, visits, lambda each: remote.mark(each.shell, roots, f"{prefix}{numbers[each]}"))
    _on_each(pool, visits[1:], look)
    _on_each(pool, visits, lambda each: each.shell.run("unmark"))
