"""Gives a worker the variables with which MPI takes it for its placeholder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pytorch_mpi import mpi_installation
from pytorch_mpi.agent import daemon, interfaces, machine
from pytorch_mpi.cluster.records import Interface, Plan
from pytorch_mpi.planning import command_line, routes
from pytorch_mpi.workers.rendezvous import Rendezvous

# What an mpirun or srun that started the launcher has said of its own job.
_INHERITED = re.compile(
    r"(PMI|SLURM)_.*|(PMIX|OMPI|PRTE)_(?!MCA_).*|OMPI_MCA_(ess|orte|pmix|num_procs).*"
)
_ADOPTED = re.compile(r"(PMIX|OMPI|PRTE)_\w+")


@contextmanager
def without_inherited_identity() -> Iterator[None]:
    """Afterwards the variables are as before, so libraries and children see only the launcher's."""
    before = dict(os.environ)
    inherited = {
        n for n in before if _INHERITED.fullmatch(n) and not mpi_installation.is_location(n)
    }
    for name in inherited.union(mpi_installation.find_misleading_variables()):
        del os.environ[name]
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({n: v for n, v in before.items() if os.environ.get(n) != v})


def hold_until_exit(descriptor: int) -> None:
    """A file object would be closed with the interpreter, which is before MPI is finalized."""
    # A DataLoader's worker would keep it open after this process has gone.
    left = [descriptor]
    os.register_at_fork(after_in_child=lambda: os.close(left.pop()) if left else None)


def adopt(here: Rendezvous, plan: Plan, own: Interface, folder: Path) -> int:
    """Return the pipe that the placeholder holds open."""
    settings = command_line.transport_settings(plan.transport)
    settings |= {f"btl_{name}_backing_directory": str(folder) for name in ("sm", "vader")}
    # The job uses none of these, and libfabric alone can search for a second.
    settings["btl"] = "^ofi,openib,uct,usnic"
    if not machine.allows_cross_memory_attach():
        settings["smsc"] = "^cma"
    for name, value in settings.items():
        os.environ.setdefault(f"OMPI_MCA_{name}", value)
    ports = interfaces.find_infiniband()
    os.environ.update(routes.for_mpi(own, interfaces.find(), ports, plan.links, os.environ))

    pipe = _open_pipes(here, folder)
    received = bytearray()

    def read() -> bool:
        with suppress(BlockingIOError):
            received.extend(os.read(pipe, 1 << 16))
        return received.endswith(b"\0\0")

    here.wait(read, lambda: "mpirun to start this rank")
    for entry in os.fsdecode(bytes(received)).split("\0"):
        name, _, value = entry.partition("=")
        if _ADOPTED.fullmatch(name):
            os.environ.setdefault(name, value)
    return pipe


def _open_pipes(here: Rendezvous, folder: Path) -> int:
    outgoing, incoming = (
        folder / f"{here.rank}.{p}" for p in (daemon.FROM_WORKER, daemon.TO_WORKER)
    )
    here.wait(incoming.exists, lambda: f"{folder}, which the first worker on this host makes")
    if folder.lstat().st_uid != os.geteuid():
        raise RuntimeError(f"{folder} is another user's. Start a host's workers as one user.")
    hold_until_exit(os.open(outgoing, os.O_RDWR))
    return os.open(incoming, os.O_RDONLY | os.O_NONBLOCK)
