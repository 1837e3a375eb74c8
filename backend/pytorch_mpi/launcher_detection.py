"""Tells what has started this process. Left to itself, MPI would make it a world of one."""

import multiprocessing
import os
import shlex
import sys

_REMEDY = "Start it with `pytorch-mpi run`, this MPI's mpirun, `srun --mpi=pmix` or torchrun."
_CLAIM = "PYTORCH_MPI_CLAIMED_RANK"
_IDENTITY = ("PMIX_NAMESPACE", "PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
# What torchrun, mpirun and srun call the same things.
_NUMBERS = (
    ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"),
    ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"),
    ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"),
    ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", ""),
)
_SLURM_PORTS = range(20_000, 30_000)

_exported: set[str] = set()


def claim_rank() -> None:
    """Tell this process's children that the rank in their environment is taken."""
    if identity := _identity():
        os.environ[_CLAIM] = f"{os.getpid()}:{identity}"


def is_child_of_a_rank() -> bool:
    """MPI_Init would then hang: https://github.com/open-mpi/ompi/issues/12027"""
    owner, _, claimed = os.environ.get(_CLAIM, "").partition(":")
    return bool(owner) and owner != str(os.getpid()) and claimed == _identity()


def unavailable_reason(world_size: int = -1) -> str | None:
    """Say why MPI cannot connect this job's processes, if the environment shows that it cannot.

    `world_size` is the size that the program itself states, if it does.
    """
    if is_child_of_a_rank():
        return (
            "This process was started by a rank of an MPI job, and cannot take that rank's place. "
            f"Start its program as the rank, with `pytorch-mpi run {_own_program()} ...`, or name "
            '"gloo" or "nccl" here.'
        )
    if _is_started_by("OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"):
        return None
    return singleton_error(world_size)


def needs_bootstrap(world_size: int, *, is_replacement: bool) -> bool:
    """Return whether this is a worker of a job that MPI does not know. All its workers agree."""
    size = world_size if world_size > 0 else _count("WORLD_SIZE")
    is_child = multiprocessing.parent_process() is not None
    if is_child_of_a_rank() or (is_child and is_replacement):
        return is_replacement
    if not _is_started_by("OMPI_COMM_WORLD_SIZE", "PMIX_RANK"):
        return is_replacement or unavailable_reason(world_size) is not None
    known = _count("OMPI_COMM_WORLD_SIZE") or _count("SLURM_STEP_NUM_TASKS")
    if not size or not known or size == known:
        return False
    # A program that names "mpi" may pass any size, unless it has started workers of its own.
    return is_replacement or (size > 1 and (known == 1 or is_child))


def has_only_sruns_pmi() -> bool:
    """Plain srun offers PMI-2 on some clusters, which Open MPI 5 does not speak."""
    is_step = _count("SLURM_STEP_NUM_TASKS") > 1 and "PMIX_RANK" not in os.environ
    return is_step and _is_started_by("PMI_RANK") and not is_child_of_a_rank()


def complete_from_slurm(url: str, rank: int, size: int) -> tuple[str, int, int]:
    """Plain srun gives no address. Take the step's first host, and a port by the step's number."""
    is_step = _count("SLURM_STEP_NUM_TASKS") > 1 and "SLURM_PTY_PORT" not in os.environ
    if not is_step:
        return url, rank, size
    if rank < 0 and "RANK" not in os.environ:
        rank = _count("SLURM_PROCID")
    if size < 0 and "WORLD_SIZE" not in os.environ:
        size = _count("SLURM_STEP_NUM_TASKS")
    if url == "env://" and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        from pytorch_mpi.hosts import slurm

        step = 97 * _count("SLURM_JOB_ID") + _count("SLURM_STEP_ID")
        os.environ.setdefault("MASTER_ADDR", slurm.parse(nodes)[0].name)
        os.environ.setdefault("MASTER_PORT", str(_SLURM_PORTS[step % len(_SLURM_PORTS)]))
    return url, rank, size


def export_torchruns_names(rank: int, size: int) -> None:
    """Only once MPI has started: before, they would change which branch a script takes."""
    torchruns, *launchers = zip(*_NUMBERS, strict=True)
    for names in launchers:
        if [os.environ.get(name) for name in names[:2]] == [str(rank), str(size)]:
            for name, source in zip(torchruns, names, strict=True):
                if source in os.environ and name not in os.environ:
                    os.environ[name] = os.environ[source]
                    _exported.add(name)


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
    return has_rank and ("RANK" not in os.environ or "RANK" in _exported)


def _is_started_by(*names: str) -> bool:
    # torchrun's workers inherit the variables of an mpirun or srun that started torchrun.
    return "TORCHELASTIC_RUN_ID" not in os.environ and any(name in os.environ for name in names)


def _own_program() -> str:
    """Without its arguments, which may hold secrets."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return shlex.join(["-m", spec.name.removesuffix(".__main__")])
    return shlex.quote(getattr(main, "__file__", "SCRIPT"))


def _identity() -> str:
    return " ".join(os.environ[name] for name in _IDENTITY if name in os.environ)


def _count(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
