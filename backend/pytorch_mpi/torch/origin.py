"""Tells what has started this process. Left to itself, MPI would make it a world of one."""

import os
import shlex
import sys
from collections.abc import Mapping
from typing import NamedTuple

from pytorch_mpi.cluster import protocol

_REMEDY = "Start it with `pytorch-mpi run`, this MPI's mpirun, `srun --mpi=pmix` or torchrun."
_CLAIM = "PYTORCH_MPI_CLAIMED_RANK"
_IDENTITY = ("PMIX_NAMESPACE", "PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
_SLURM_PORTS = range(20_000, 30_000)

_exported: set[str] = set()


class Origin(NamedTuple):
    """A size is 0 where it is not given."""

    is_torchrun: bool
    # Whether mpirun or srun has given it a rank in a way that Open MPI 5 knows, and in another.
    has_pmix: bool
    has_pmi: bool
    # MPI_Init would then hang: https://github.com/open-mpi/ompi/issues/12027
    is_child_of_a_rank: bool
    world_size: int
    mpirun_size: int
    pmi_size: int
    srun_size: int

    def unavailable_reason(self, stated_size: int = -1) -> str | None:
        """Say why MPI cannot connect this job's processes, if the environment shows it."""
        if self.is_child_of_a_rank:
            return (
                "This process was started by a rank of an MPI job, and cannot take that rank's "
                f"place. Start its program as the rank, with `pytorch-mpi run {_own_program()} "
                '...`, or name "gloo" or "nccl" here.'
            )
        return None if self.has_pmix or self.has_pmi else self.singleton_error(stated_size)

    def needs_bootstrap(self, stated_size: int, *, is_replacement: bool, is_child: bool) -> bool:
        """Whether this is a worker of a job that MPI does not know. All its workers agree."""
        if self.is_child_of_a_rank or (is_child and is_replacement):
            return is_replacement
        if not self.has_pmix:
            return is_replacement or self.unavailable_reason(stated_size) is not None
        size = stated_size if stated_size > 0 else self.world_size
        known = self.mpirun_size or self.srun_size
        if not size or not known or size == known:
            return False
        # A program that names "mpi" may pass any size, unless it has started workers of its own.
        return is_replacement or (size > 1 and (known == 1 or is_child))

    def has_only_sruns_pmi(self) -> bool:
        """Plain srun offers PMI-2 on some clusters, which Open MPI 5 does not speak."""
        is_step = self.srun_size > 1 and not self.is_child_of_a_rank
        return is_step and self.has_pmi and not self.has_pmix

    def singleton_error(self, stated_size: int = -1) -> str | None:
        """Say why a singleton, which is MPI's world of one, is wrong for this job, if it is."""
        unknown = "a launcher without MPI, such as torch.multiprocessing.spawn"
        claims = (
            (self.world_size * self.is_torchrun, "torchrun"),
            (self.srun_size, "srun without --mpi=pmix"),
            (self.mpirun_size or self.pmi_size, "the launcher of a different MPI"),
            (self.world_size, f"{unknown} (WORLD_SIZE is set)"),
            (stated_size, f"{unknown} (world_size= was given)"),
        )
        for processes, launcher in claims:
            if processes > 1:
                return (
                    f"The mpi backend cannot connect this job's {processes} processes, because "
                    f"they were started by {launcher}. {_REMEDY}"
                )
        return None


def of(variables: Mapping[str, str], process: int) -> Origin:
    # torchrun's workers inherit the variables of an mpirun or srun that started torchrun.
    is_torchrun = "TORCHELASTIC_RUN_ID" in variables
    owner, _, claimed = variables.get(_CLAIM, "").partition(":")
    sizes = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    return Origin(
        is_torchrun,
        not is_torchrun and ("OMPI_COMM_WORLD_SIZE" in variables or "PMIX_RANK" in variables),
        not is_torchrun and "PMI_RANK" in variables,
        owner not in ("", str(process)) and claimed == _identity(variables),
        *(_count(name, variables) for name in sizes),
    )


def find() -> Origin:
    return of(os.environ, os.getpid())


def claim_rank() -> None:
    """Tell this process's children that the rank in their environment is taken."""
    if identity := _identity(os.environ):
        os.environ[_CLAIM] = f"{os.getpid()}:{identity}"


def complete_from_slurm(url: str, rank: int, size: int) -> tuple[str, int, int]:
    """Plain srun gives no address. Take the step's first host, and a port by the step's number."""
    is_step = _count("SLURM_STEP_NUM_TASKS") > 1 and "SLURM_PTY_PORT" not in os.environ
    if not is_step or "rank=" in url:
        return url, rank, size
    if rank < 0 and "RANK" not in os.environ:
        rank = _count("SLURM_PROCID")
    if size < 0 and "WORLD_SIZE" not in os.environ:
        size = _count("SLURM_STEP_NUM_TASKS")
    if url == "env://" and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        from pytorch_mpi.cluster import slurm

        step = 97 * _count("SLURM_JOB_ID") + _count("SLURM_STEP_ID")
        os.environ.setdefault("MASTER_ADDR", slurm.parse(nodes)[0].name)
        os.environ.setdefault("MASTER_PORT", str(_SLURM_PORTS[step % len(_SLURM_PORTS)]))
    return url, rank, size


def export_torchruns_names(rank: int, size: int) -> None:
    """Only once MPI has started: before, they would change which branch a script takes."""
    torchruns, *launchers = zip(*protocol.RANK_VARIABLES, strict=True)
    for names in launchers:
        if [os.environ.get(name) for name in names[:2]] == [str(rank), str(size)]:
            for name, source in zip(torchruns, names, strict=True):
                if source in os.environ and name not in os.environ:
                    os.environ[name] = os.environ[source]
                    _exported.add(name)


def only_mpi_can_connect() -> bool:
    """Return whether mpirun or srun started this process, without what env:// needs."""
    has_rank = "OMPI_COMM_WORLD_RANK" in os.environ or "PMIX_RANK" in os.environ
    return has_rank and ("RANK" not in os.environ or "RANK" in _exported)


def _own_program() -> str:
    """Without its arguments, which may hold secrets."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return shlex.join(["-m", spec.name.removesuffix(".__main__")])
    return shlex.quote(getattr(main, "__file__", "SCRIPT"))


def _identity(variables: Mapping[str, str]) -> str:
    return " ".join(variables[name] for name in _IDENTITY if name in variables)


def _count(name: str, variables: Mapping[str, str] | None = None) -> int:
    value = (os.environ if variables is None else variables).get(name, "")
    return int(value) if value.isdecimal() else 0
