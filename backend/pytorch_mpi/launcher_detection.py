"""Recognises jobs in which MPI would make each process a world of one, to train alone."""

import os

_REMEDY = "Start it with `mpirun -n N python ...` or `srun --mpi=pmix`, or use another backend."
_CLAIM = "PYTORCH_MPI_CLAIMED_RANK"
_IDENTITY = ("PMIX_NAMESPACE", "PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")


def claim_rank() -> None:
    """Tell this process's children that the rank in their environment is taken."""
    if identity := _identity():
        os.environ[_CLAIM] = f"{os.getpid()}:{identity}"


def unavailable_reason(world_size: int = -1) -> str | None:
    """Say why MPI cannot connect this job's processes, if the environment shows that it cannot.

    `world_size` is the size that the program itself states, if it does.
    """
    # MPI_Init would hang: https://github.com/open-mpi/ompi/issues/12027
    owner, _, claimed = os.environ.get(_CLAIM, "").partition(":")
    if owner and owner != str(os.getpid()) and claimed == _identity():
        return (
            "This process was started by a rank of an MPI job, and cannot take that rank's place. "
            "Communicate from the rank itself, or use another backend here."
        )
    # torchrun's workers inherit the variables of an mpirun or srun that started torchrun.
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    started_by_mpi = any(
        name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK")
    )
    if started_by_mpi and not under_torchrun:
        return None
    return singleton_error(world_size)


def singleton_error(world_size: int = -1) -> str | None:
    """Say why a singleton, which is MPI's world of one, is wrong for this job, if it is."""
    unknown = "a launcher without MPI, such as torch.multiprocessing.spawn"
    claims = (
        (_count("WORLD_SIZE") if "TORCHELASTIC_RUN_ID" in os.environ else 0, "torchrun"),
        (_count("SLURM_STEP_NUM_TASKS"), "srun without --mpi=pmix"),
        (_count("OMPI_COMM_WORLD_SIZE") or _count("PMI_SIZE"), "the launcher of a different MPI"),
        (_count("WORLD_SIZE"), f"{unknown} (WORLD_SIZE is set)"),
        (world_size, f"{unknown} (world_size= was given)"),
    )
    for processes, launcher in claims:
        if processes > 1:
            return (
                f"The mpi backend cannot connect this job's {processes} processes, because they "
                f"were started by {launcher}. {_REMEDY}"
            )
    return None


def only_mpi_can_connect() -> bool:
    """Return whether mpirun or srun started this process, without what env:// needs."""
    has_rank = "OMPI_COMM_WORLD_RANK" in os.environ or "PMIX_RANK" in os.environ
    return has_rank and "RANK" not in os.environ


def _identity() -> str:
    return " ".join(os.environ[name] for name in _IDENTITY if name in os.environ)


def _count(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
