"""Divides this machine's cores among its ranks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.agent.sysfs import read_setting


class Core(NamedTuple):
    threads: set[int]
    # Its speed beside the others', where the kernel knows of a difference.
    capacity: int = 0


class Share(NamedTuple):
    cpus: frozenset[int]
    threads: int


def find(root: Path = Path("/")) -> list[Core]:
    """Return the cores that this process may use."""
    cores: dict[str, Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = read_setting(folder / "topology/thread_siblings_list") or str(cpu)
        capacity = int(read_setting(folder / "cpu_capacity") or 0)
        cores.setdefault(siblings, Core(set(), capacity)).threads.add(cpu)
    return list(cores.values())


def find_quota() -> int | None:
    """Return how many cores' time a container allows, as with `docker run --cpus`."""
    quota, _, period = read_setting(Path("/sys/fs/cgroup/cpu.max")).partition(" ")
    return int(quota) // int(period) if quota.isdecimal() else None


def share(cores: Sequence[Core], rank: int, ranks: int, quota: int | None = None) -> Share:
    """With more ranks than cores, or a quota, the kernel places the ranks better than we can."""
    usable = len(cores) if quota is None else min(quota, len(cores))
    threads = [core.threads for core in sorted(cores, key=lambda core: -core.capacity)]
    if ranks > usable or usable < len(cores):
        return Share(frozenset().union(*threads), max(1, usable // ranks))
    # Neighbours share caches, but on a Spark they are all fast or all slow.
    own = threads[usable * rank // ranks : usable * (rank + 1) // ranks]
    if len({core.capacity for core in cores}) > 1:
        own = threads[rank::ranks]
    return Share(frozenset().union(*own), len(own))
