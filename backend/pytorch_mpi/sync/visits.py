"""Logs in to all hosts, and takes each step on all of them at once."""

import functools
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import Finding
from pytorch_mpi.sync import remote
from pytorch_mpi.sync.remote import Description
from pytorch_mpi.sync.shell import Processes, Shell

# sshd and a board's disk gain nothing from more.
_HOSTS_AT_ONCE = 32
_CLOSING_SECONDS = 2

# It stands where progress has a host's name.
READING = "reading the files here"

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
    # For each tree, who else has the very same folder and serves it.
    served_by: list["Visit | None"] = field(default_factory=list)
    has_failed: bool = False
    _description: Description | None = None

    @property
    def description(self) -> Description:
        # Before Python 3.12, a cached_property would ask only one host at a time.
        self._description = self._description or remote.describe(self.shell)
        return self._description

    def fail(self, cause: str, remedy: str) -> None:
        self.has_failed = True
        self.findings.append(Finding(self.host.name, "files", cause, remedy))

    def lock(self, progress: Progress) -> None:
        remote.lock(self.shell, lambda: progress(self.host.name, "waits for another sync"))

    def find_rsync(self, here: Description) -> Callable[[], str]:
        """The host is lent one only when that is called."""
        return functools.cache(lambda: remote.rsync_command(self.shell, here, self.description))


def require_programs(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise CommandError(
                f"copying between the hosts needs {program} on this machine",
                f"Install it, as with `sudo apt install {program}`.",
            )


@contextmanager
def visiting(hosts: Sequence[Host]) -> Iterator[tuple[list[Visit], Executor]]:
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


def on_each(pool: Executor, visits: Sequence[Visit], step: Callable[[Visit], object]) -> None:
    """Run a step for those visits that have not failed, all at once."""

    def attempt(visit: Visit) -> None:
        try:
            step(visit)
        except CommandError as error:
            visit.fail(error.cause, error.remedy)
            # Its lock is released, for which another sync may be waiting.
            visit.shell.close()

    list(pool.map(attempt, [visit for visit in visits if not visit.has_failed]))
