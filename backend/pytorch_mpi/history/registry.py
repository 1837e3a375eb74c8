"""The jobs that this user has started. Each has a folder, whose name is its number.

The launcher holds a lock in that folder for as long as it lives. So the kernel says whether a job
is running, also after a reboot, and no daemon is needed.
"""

import fcntl
import itertools
import json
import os
import re
import shutil
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from pytorch_mpi.agent import processes
from pytorch_mpi.errors import CommandError, InputError, excerpt

KEPT_JOBS = 100
# Below the home folder. XDG_STATE_HOME is not used, since it may differ between two logins.
_FOLDER = "~/.local/state/pytorch-mpi/jobs"
_VERSION = 1
_RECORD, _LOCK = "job.json", "lock"

State = Literal[
    "starting", "running", "restarting", "stopping", "finished", "failed", "stopped", "lost"
]
_ACTIVE = ("starting", "running", "restarting", "stopping")


@dataclass(frozen=True)
class Rank:
    """None stands for what is not known."""

    rank: int
    host: str
    memory_bytes: int | None = None
    peak_memory_bytes: int | None = None
    celsius: float | None = None
    seconds_in_calls: float | None = None
    status: int | None = None
    killed_for_memory: bool = False


@dataclass(frozen=True)
class Job:
    number: int
    name: str = ""
    state: State = "lost"
    status: int | None = None
    hosts: list[str] = field(default_factory=list)
    started: str = ""
    seconds: float = 0
    restarts: int = 0
    # Whether it was stopped while its ranks were still saving.
    was_out_of_time: bool = False
    folder: str = ""
    shared: list[str] = field(default_factory=list)
    # The launcher's host and process.
    launcher: str = ""
    pid: int = 0
    ranks: list[Rank] = field(default_factory=list)

    @property
    def is_active(self) -> bool:
        return self.state in _ACTIVE

    @property
    def title(self) -> str:
        return f"job {self.number}" + f" ({self.name})" * bool(self.name)


def folder_of(number: int) -> Path:
    return _top() / str(number)


def checked_name(name: str) -> str:
    if name.isdecimal() or not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InputError(
            f"{excerpt(name)} cannot be a job's name",
            "Write up to 64 letters, digits, '.', '-' and '_', and not only digits.",
        )
    return name


@contextmanager
def entering(job: Job, *, is_name_chosen: bool) -> Iterator[Job]:
    """Give it the next number. It counts as running until the block ends."""
    _top().mkdir(parents=True, exist_ok=True)
    _top().chmod(0o700)
    with (_top() / _LOCK).open("a") as one_at_a_time:
        fcntl.flock(one_at_a_time, fcntl.LOCK_EX)
        others = list_all()
        for other in others:
            if is_name_chosen and other.is_active and other.name == job.name:
                raise InputError(
                    f"{other.title} is still running", "Stop it, or choose another --name."
                )
        for old in others[: 1 - KEPT_JOBS]:
            if not old.is_active:
                shutil.rmtree(folder_of(old.number), ignore_errors=True)
        job = replace(job, number=others[-1].number + 1 if others else 1)
        folder_of(job.number).mkdir(mode=0o700)
        alive = (folder_of(job.number) / _LOCK).open("a")
        fcntl.flock(alive, fcntl.LOCK_EX)
        save(job)
    with alive:
        yield job


def save(job: Job) -> None:
    new = folder_of(job.number) / f"{_RECORD}.new"
    new.write_text(json.dumps({"version": _VERSION, **asdict(job)}))
    new.replace(new.with_name(_RECORD))


def load(number: int) -> Job:
    """A loss of power may have left its record empty. Its output can still be read."""
    # First, since the launcher writes how the job has ended before it lets go of the lock.
    has_launcher = is_running(number)
    try:
        saved = json.loads((folder_of(number) / _RECORD).read_bytes())
        fields = {name: saved[name] for name in Job.__annotations__}
        ranks = [Rank(**{n: each[n] for n in Rank.__annotations__}) for each in saved["ranks"]]
    except (OSError, ValueError, LookupError, TypeError):
        return Job(number, state="running" if has_launcher else "lost")
    job = replace(Job(**fields), number=number, ranks=ranks)
    return replace(job, state="lost") if job.is_active and not has_launcher else job


def is_running(number: int) -> bool:
    try:
        with (folder_of(number) / _LOCK).open() as alive:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def list_all() -> list[Job]:
    names = (each.name for each in _top().glob("*") if each.name.isdecimal())
    return list(map(load, sorted(map(int, names))))


def find_shared() -> list[str]:
    """Return the folders that running jobs share."""
    with suppress(OSError):
        return list(itertools.chain(*(job.shared for job in list_all() if job.is_active)))
    return []


def find_formerly_shared() -> dict[tuple[str, str], float]:
    """By host and folder, return when the last job ended that has shared that with it."""
    ends = [
        ((folder_of(job.number) / _RECORD).stat().st_mtime, rank.host, folder)
        for job in list_all()
        if not job.is_active
        for rank in job.ranks
        for folder in job.shared
    ]
    return {(host, folder): moment for moment, host, folder in sorted(ends)}


def find(wanted: str) -> Job:
    """By its number or its name. Of several with that name, take the running or the newest one."""
    found = [job for job in list_all() if wanted in (str(job.number), job.name)]
    active = [job for job in found if job.is_active]
    if not found:
        raise InputError(f"there is no job {excerpt(wanted)}", "`pytorch-mpi jobs` lists them.")
    if len(active) > 1:
        numbers = ", ".join(str(job.number) for job in active)
        raise InputError(f"several running jobs have that name: {numbers}", "Give its number.")
    return (active or found)[-1]


def request_stop(job: Job) -> None:
    # Machines and containers may share a home folder, and another's process id means nothing here.
    lock = folder_of(job.number) / _LOCK
    if job.launcher == socket.gethostname() and processes.has_open(job.pid, lock):
        # Ctrl-Z may have suspended it.
        for number in (signal.SIGTERM, signal.SIGCONT):
            with suppress(ProcessLookupError):
                os.kill(job.pid, number)
    elif is_running(job.number):
        raise CommandError(
            f"{job.title} was started on another machine or in a container, {job.launcher}",
            "Stop it there.",
        )


def _top() -> Path:
    # Path.home() raises for a user whom a container does not know.
    return Path(os.path.expanduser(_FOLDER)).absolute()  # noqa: PTH111
