"""Starts MPI among *workers*: processes that another launcher, such as torchrun, has started.

    rendezvous (through the launcher's store) -> agreement -> daemons (under agents) -> adoption

Rank 0 runs an mpirun with one idle *placeholder* for each worker, and each worker then takes its
placeholder's identity.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytorch_mpi.agent import daemon, interfaces
from pytorch_mpi.errors import CommandError
from pytorch_mpi.planning import routes
from pytorch_mpi.workers import adoption, agreement, daemons
from pytorch_mpi.workers.rendezvous import Rendezvous, Store


@contextmanager
def as_mpi_rank(
    store: Store, rank: int, size: int, seconds: float
) -> Iterator[tuple[int, str] | None]:
    """Start MPI inside this.

    It yields a descriptor that reaches its end when the job is ended, and this worker's address.
    """
    with adoption.without_inherited_identity(), ExitStack() as stack:
        if size == 1:
            yield None
            return
        here = Rendezvous(store, rank, size, time.monotonic() + seconds)
        with here.sharing_failures():
            try:
                plan, agent = agreement.agree(here, stack)
                own, folder = interfaces.find_one(plan.addresses[rank]), plan.folder(here.job, rank)
                if agent:
                    daemons.start(here, plan, agent.node, own, folder)
                pipe = adoption.adopt(here, plan, own, folder)
            except CommandError as error:
                raise RuntimeError(f"{error.cause}. {error.remedy}") from None
        if agent:
            adoption.hold_until_exit(os.dup(agent.connection.stdin.fileno()))
        yield pipe, own.address
        if agent:
            agent.connection.send(daemon.note_start(str(folder)))
    if len(set(plan.addresses)) > 1:
        os.environ.update(routes.for_other_backends(own, os.environ))
