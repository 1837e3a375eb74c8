"""How much memory this host could give to ranks."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from pytorch_mpi import jetson
from pytorch_mpi.agent.calls import remote
from pytorch_mpi.agent.sysfs import read_setting
from pytorch_mpi.cluster.records import Pool

_QUERY_SECONDS = 10


@remote
def find_pools() -> list[Pool]:
    """Return the main memory, and then that of each GPU which has its own."""
    return [of_main_memory(), *([] if jetson.is_jetson() else of_gpus())]


def of_main_memory(root: Path = Path("/")) -> Pool:
    kib = dict(re.findall(r"(?m)^(\w+):\s*(\d+) kB", read_setting(root / "proc/meminfo")))
    free, total = 1024 * int(kib["MemAvailable"]), 1024 * int(kib["MemTotal"])
    # A container or a Slurm job may have a limit, in its own control group or in one above.
    own = re.search(r"(?m)^0::/(.*)", read_setting(root / "proc/self/cgroup"))
    for group in (Path(own[1]), *Path(own[1]).parents) if own else ():
        folder = root / "sys/fs/cgroup" / group
        limit = read_setting(folder / "memory.max")
        # The rest of what it is charged for is cached files, which Linux would drop.
        held = re.findall(r"(?m)^(?:anon|shmem) (\d+)", read_setting(folder / "memory.stat"))
        if limit.isdecimal():
            free = min(free, int(limit) - sum(map(int, held)))
    return Pool(free, total)


def of_gpus() -> list[Pool]:
    """For a DGX Spark's, which shares the main memory, nvidia-smi gives no numbers."""
    query = ["nvidia-smi", "--query-gpu=memory.free,memory.total", "--format=csv,noheader,nounits"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        query.append(f"--id={visible}")
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.check_output(
            query, stdin=subprocess.DEVNULL, text=True, timeout=_QUERY_SECONDS
        )
        rows = re.findall(r"(?m)^(\d+), (\d+)$", listing)
        return [Pool(int(free) << 20, int(total) << 20) for free, total in rows]
    return []
