"""Lets a job's ranks agree on whether ours takes NCCL's place. One that cannot use NCCL decides.

Otherwise the two kinds would wait for each other. Under mpirun they hear of that rank as MPI
starts, since a program's own address may be of no use there. Other launchers have a store.
"""

import contextlib
import os
import sys
import time
from typing import Any

import torch.distributed as dist

from pytorch_mpi import settings
from pytorch_mpi.findings import sanitize
from pytorch_mpi.torch import joining, world
from pytorch_mpi.torch.patches import replacement
from pytorch_mpi.torch.patches.patching import Arguments

_DECISION, _KEEP = "pytorch-mpi/nccl", b"keep"
# A rank without pytorch-mpi never answers, and its job must still start.
_PATIENCE = 60


def for_default_group(call: Arguments) -> None:
    """`call` is the arguments of init_process_group. It gets the store, if one was opened."""
    fault, timeout = replacement.own_fault(), call["timeout"] or dist.default_pg_timeout
    if world.has_started() or not (fault or settings.replaces() is None):
        return
    if not joining.needs_bootstrap(call["world_size"], is_replacement=True):
        if not (fault or _is_one_machine()):
            with contextlib.suppress(RuntimeError, ValueError):  # NCCL does not need this MPI.
                world.join(timeout, call["world_size"])
        return
    try:
        store, rank, size = joining.rendezvous(call | {"timeout": timeout})
    except joining.NoRendezvousError:
        return  # Whichever backend carries the job says so.
    _vote(store, rank, size)
    if call["store"] is None and not replacement.translate(call["backend"]):
        store = dist.PrefixStore("default_pg", store)  # As PyTorch has it.
    call.update(store=store, rank=rank, world_size=size, init_method=None)


def for_later_group() -> None:
    if not world.has_started() and (replacement.own_fault() or settings.replaces() is None):
        _vote(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())


def _is_one_machine() -> bool:
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return os.environ["OMPI_COMM_WORLD_SIZE"] == os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    return os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1"


def _vote(store: Any, rank: int, size: int) -> None:
    """The first decision that reaches the store stands."""
    if fault := replacement.own_fault():
        if store.compare_set(_DECISION, "", fault) == _KEEP:
            store.set(_DECISION, fault)  # torchrun keeps the store when it restarts the job.
            raise RuntimeError(
                f"The other ranks have gone on with NCCL, but {fault}. "
                "Set PYTORCH_MPI_REPLACES=nccl on every host."
            )
        return
    store.set(f"{_DECISION}/{rank}", _KEEP)
    votes, deadline = [f"{_DECISION}/{each}" for each in range(size)], time.monotonic() + _PATIENCE
    while not (store.check([_DECISION]) or store.check(votes)):
        if time.monotonic() > deadline:
            sys.stderr.write(
                f"pytorch-mpi: rank {rank} keeps NCCL, although some rank has not said in "
                f"{_PATIENCE} s whether it can. To skip this wait, set PYTORCH_MPI_REPLACES=none.\n"
            )
            break
        time.sleep(0.02)
    if (decision := store.compare_set(_DECISION, "", _KEEP)) != _KEEP:
        replacement.faults_heard.append(sanitize(decision.decode(errors="replace")))
