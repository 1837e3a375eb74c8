"""Divides this machine's cores among its ranks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.launch.kernel import read_setting


class Share(NamedTuple):
    cpus: frozenset[int]
    threads: int


def find() -> list[set[int]]:
    """Return the cores that this process may use, each as its hardware threads."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(read_setting(siblings) or str(cpu), set()).add(cpu)
    return list(cores.values())


def find_quota() -> int | None:
    """Return how many cores' time a container allows, as with `docker run --cpus`."""
    quota, _, period = read_setting(Path("/sys/fs/cgroup/cpu.max")).partition(" ")
    return int(quota) // int(period) if quota.isdecimal() else None


def share(cores: Sequence[set[int]], rank: int, ranks: int, quota: int | None = None) -> Share:
    """With more ranks than cores, or a quota, the kernel places the ranks better than we can."""
    usable = len(cores) if quota is None else min(quota, len(cores))
    if ranks > usable or usable < len(cores):
        return Share(frozenset().union(*cores), max(1, usable // ranks))
    own = cores[usable * rank // ranks : usable * (rank + 1) // ranks]
    return Share(frozenset().union(*own), len(own))
