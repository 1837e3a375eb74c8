"""How much memory the ranks take, and whether Linux has killed one for it."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytorch_mpi.agent import processes
from pytorch_mpi.agent.sysfs import read_setting
from pytorch_mpi.cluster.records import Memory

# A large process on a board that swaps takes a while to die.
_RECENT_SAMPLES = 30


class MemoryLog:
    def __init__(self) -> None:
        self._kills = deque([_count_kills()], maxlen=_RECENT_SAMPLES)

    def sample(self, wrappers: Mapping[int, int]) -> Iterator[Memory]:
        """Each rank's largest process counts, since a DataLoader's workers share its pages."""
        self._kills.append(_count_kills())
        children = processes.find_children()
        for wrapper, rank in wrappers.items():
            family = list(children.get(wrapper, ()))
            for process in family:
                family += children.get(process, ())
            statuses = "".join(read_setting(Path(f"/proc/{each}/status")) for each in family)
            yield Memory(rank, _largest("VmRSS", statuses), _largest("VmHWM", statuses))

    def has_just_run_out(self) -> bool:
        return _count_kills() > self._kills[0]


def _count_kills() -> int:
    """The count includes those for the limit of a container or of a Slurm job."""
    found = re.search(r"(?m)^oom_kill (\d+)", read_setting(Path("/proc/vmstat")))
    return int(found[1]) if found else 0


def _largest(field: str, statuses: str) -> int:
    return 1024 * max(map(int, re.findall(rf"(?m)^{field}:\s*(\d+) kB", statuses)), default=0)
