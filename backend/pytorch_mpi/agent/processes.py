"""Finds, signals and ends a job's processes on this machine."""

import os
import re
import signal
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from pytorch_mpi.cluster import protocol


def find_marked(job: str) -> list[int]:
    mark, found = f"{protocol.JOB_VARIABLE}={job}".encode(), []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark in (folder / "environ").read_bytes().split(b"\0"):
                found.append(int(folder.name))
    return found


def kill_all(find: Callable[[], list[int]]) -> None:
    # Again and again, since a process may fork while it is being found.
    for _ in range(20):
        processes = find()
        if not processes:
            return
        for process in processes:
            with suppress(OSError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.05)


def find_recipients(wrappers: Collection[int], number: int) -> list[int]:
    """Return the wrappers' descendants that are to get this signal.

    It reaches a program that a shell script has started. It spares what a handler may need: the
    children of a Python process, such as a DataLoader's workers, and a `tee` in its pipeline.
    """
    children = find_children()
    found = [child for wrapper in wrappers for child in children.get(wrapper, ())]
    for process in found:
        with suppress(OSError):
            if not Path(f"/proc/{process}/exe").readlink().name.startswith("python"):
                siblings = children.get(process, [])
                found += [each for each in siblings if handles(each, number)] or siblings
    return found


def as_shell_reports(status: int) -> int:
    """Python gives a signal's number as negative, and a shell adds it to 128."""
    return 128 - status if status < 0 else status


def ignore_warning_signals() -> None:
    """Slurm sends a job's to every step. They are meant for the ranks."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


def find_children() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        children.setdefault(parent_of(int(folder.name)), []).append(int(folder.name))
    return children


def has_open(process: int, file: Path) -> bool:
    for descriptor in Path(f"/proc/{process}/fd").glob("*"):
        with suppress(OSError):
            if descriptor.samefile(file):
                return True
    return False


def handles(process: int, number: int) -> bool:
    with suppress(OSError):
        status = Path(f"/proc/{process}/status").read_bytes()
        if caught := re.search(rb"(?m)^SigCgt:\s*(\w+)", status):
            return bool(int(caught[1], 16) >> (number - 1) & 1)
    return False


def parent_of(process: int) -> int:
    """Return 0 for a process that has ended."""
    return int(next(iter(_status(process)), 0))


def start_time(process: int) -> bytes | None:
    """Return None for a process that has ended."""
    fields = _status(process)
    return fields[18] if fields else None


def still_running(start_times: Mapping[int, bytes | None]) -> list[int]:
    return [pid for pid, start in list(start_times.items()) if start and start_time(pid) == start]


def _status(process: int) -> list[bytes]:
    """Return its fields in /proc from the parent's id on, or none if it has ended."""
    try:
        state, *fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return []
    return [] if state == b"Z" else fields
