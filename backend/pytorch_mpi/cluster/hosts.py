"""Finds the hosts of a job: in a host file, or in the allocation of Slurm or PBS."""

import os
from contextlib import suppress
from pathlib import Path

from pytorch_mpi.cluster import hostfile, slurm
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import InputError


def find(file: Path | None) -> list[Host]:
    """Return no hosts if there is neither a file nor an allocation."""
    pbs_file = os.environ.get("PBS_NODEFILE")
    if file:
        return hostfile.read(file, line_is_slot=_is_same_file(file, pbs_file))
    if nodes := os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST"):
        return slurm.parse(nodes, os.environ.get("SLURM_TASKS_PER_NODE"))
    return hostfile.read(Path(pbs_file), line_is_slot=True) if pbs_file else []


def require(file: Path | None, example: str) -> list[Host]:
    if found := find(file):
        return found
    raise InputError(
        "there is no host file, and this is no Slurm or PBS job", f"Name a file: {example}"
    )


def is_in_allocation() -> bool:
    return any(map(os.environ.get, ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "PBS_NODEFILE")))


def _is_same_file(file: Path, other: str | None) -> bool:
    with suppress(OSError):
        return bool(other and file.samefile(other))
    return False
