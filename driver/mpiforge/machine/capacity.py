"""How many cores and how much memory a build can have here, within any cgroup's limits.

psutil reports the whole machine's, which in a container is too much.
"""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mpiforge.base.files import read_system_file

# For cgroup 2 and 1: the limit, the use, and the prefix of the totals in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class Capacity:
    cores: int
    # Bytes that can be had without swapping, and free bytes of swap.
    memory: int
    swap: int

    def jobs(self, memory_per_job: int) -> int:
        return max(1, min(self.cores, self.memory // memory_per_job))


def measure(root: Path = Path("/")) -> Capacity:
    meminfo = _counters(root / "proc/meminfo")
    free = (free for group in _groups(root, "memory") for free in _free_memory(group))
    quotas = (cores for group in _groups(root, "cpu") for cores in _core_quota(group))
    return Capacity(
        cores=min([len(os.sched_getaffinity(0)), *quotas]),
        memory=max(0, min([meminfo["MemAvailable"] * 1024, *free])),
        swap=meminfo.get("SwapFree", 0) * 1024,
    )


def memory_kills(root: Path = Path("/")) -> int:
    """Return how many processes the kernel has killed for memory since it started."""
    return _counters(root / "proc/vmstat").get("oom_kill", 0)


def _numbers(path: Path) -> list[int]:
    """A limit that is not set reads `max` or -1, and gives no number."""
    return [int(word) for word in read_system_file(path).split() if word.isdecimal()]


def _counters(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):? +(\d+)", read_system_file(path))}


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of all above it, whose limits bind too."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        # In a container the mount is its own group, and the deeper folders do not exist.
        group = PurePosixPath(path.lstrip("/"))
        yield from (mount / folder for folder in (group, *group.parents))


def _free_memory(group: Path) -> Iterator[int]:
    for limit_file, use_file, prefix in _MEMORY_FILES:
        for limit in _numbers(group / limit_file):
            stat = _counters(group / "memory.stat")
            # Cached files count as used, and are given back on demand.
            cached = sum(stat.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
            yield limit - sum(_numbers(group / use_file)) + cached


def _core_quota(group: Path) -> Iterator[int]:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        match [number for name in names for number in _numbers(group / name)]:
            case [quota, period]:
                yield math.ceil(quota / period)
