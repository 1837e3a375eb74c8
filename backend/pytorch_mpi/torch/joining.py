"""Reconciles what a program says of its rank, size and store with the job that MPI knows."""

import multiprocessing
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pytorch_mpi.cluster import protocol
from pytorch_mpi.torch import origin, world


class NoRendezvousError(RuntimeError):
    pass


def for_default_group(call: Mapping[str, Any], *, is_replacement: bool) -> tuple[world.World, Any]:
    """Return the world and the group's store. `call` is the arguments of init_process_group."""
    timeout, store = call["timeout"], call["store"]
    if needs_bootstrap(call["world_size"], is_replacement):
        started = time.monotonic()
        store, rank, size = rendezvous(call)
        # A program that names "mpi" has only guessed that size, if its launcher has another.
        if size == 1 and not is_replacement and (why := origin.find().singleton_error()):
            raise RuntimeError(why)
        left = timeout - timedelta(seconds=time.monotonic() - started)
        here = world.bootstrap(store, rank, size, max(left, timeout / 10))
        # Also after a restart, Gloo's groups then find no keys of the attempt before.
        return here, dist.PrefixStore(f"default_pg/{here.name}", store)
    here = world.join(timeout, call["world_size"])
    _compare_numbers(here, call["rank"], call["world_size"], is_replacement)
    return here, here.open_store(timeout) if store is None else store


def take_parents_rank(call: dict[str, Any]) -> None:
    """Start MPI as the rank that mpirun started, if the launcher says that this child is to.

    Whichever backend carries the group then gets our store, since PyTorch's would listen on every
    network.
    """
    if protocol.CHILD_IS_RANK_VARIABLE in os.environ:
        timeout = call["timeout"] or dist.default_pg_timeout
        # A short time-out is meant for calls, and the hosts may start minutes apart.
        here = world.join(max(timeout, dist.default_pg_timeout), call["world_size"])
        if call["store"] is None:
            call.update(store=here.open_store(timeout), init_method=None)


def for_later_group(timeout: timedelta, *, is_replacement: bool) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    if needs_bootstrap(size, is_replacement):
        world.bootstrap(dist.distributed_c10d._get_default_store(), rank, size, timeout)
    here = world.join(timeout, size)
    if (rank, size) != (here.rank, here.size):
        raise RuntimeError(
            f"This process is rank {rank} of {size} in the default group, but rank {here.rank} of "
            f"{here.size} for MPI. Number the default group as MPI does, or make it with backend "
            '"mpi".'
        )


def require_own_job(rank: int, size: int, timeout: timedelta) -> None:
    """For a group that a library makes from its own store, as to send weights to another job.

    Ours would connect this job's ranks instead, and a broadcast could succeed without arriving.
    """
    if dist.is_initialized():
        own = dist.get_rank(), dist.get_world_size()
    else:
        here = world.join(timeout, size)
        own = here.rank, here.size
    if size > 0 and (rank, size) != own:
        raise RuntimeError(
            f"The program makes a group in which this process is rank {rank} of {size}, but it is "
            f"rank {own[0]} of {own[1]} in its job. The mpi backend cannot connect different jobs. "
            'Name "gloo" for that group, and leave gloo out of PYTORCH_MPI_REPLACES.'
        )


def require_all_for_the_first(members: Sequence[int] | None) -> None:
    """For a group that only its members make."""
    if members and len(members) < dist.get_world_size() and not world.has_started():
        raise RuntimeError(
            "Every rank must take part in starting MPI, so the first group on the mpi backend "
            "cannot have use_local_synchronization=True. First make one without that."
        )


def needs_bootstrap(size: int, is_replacement: bool) -> bool:
    if world.has_started():
        return False
    found, is_child = origin.find(), multiprocessing.parent_process() is not None
    return found.needs_bootstrap(size, is_replacement=is_replacement, is_child=is_child) or (
        found.has_only_sruns_pmi() and world.has_open_mpi_5()
    )


def rendezvous(call: Mapping[str, Any]) -> tuple[Any, int, int]:
    """Return the store, the rank and the size that a launcher without MPI gives this process."""
    # PyTorch's tutorial passes zeros for the mpi backend.
    rank, size = (call["rank"], call["world_size"]) if call["world_size"] else (-1, -1)
    store = call["store"]
    if store is None or rank < 0 or size < 0:
        url, rank, size = origin.complete_from_slurm(call["init_method"] or "env://", rank, size)
        try:
            store, rank, size = next(dist.rendezvous(url, rank, size, timeout=call["timeout"]))
        except ValueError as error:
            raise NoRendezvousError(
                f"The mpi backend cannot connect this job's {f'{size} ' * (size > 1)}processes "
                f"({error}). Start them with `pytorch-mpi run`, mpirun or torchrun, or give each "
                "its RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
            ) from None
        store.set_timeout(call["timeout"])
    if not 0 <= rank < size:
        raise ValueError(f"A job of {size} has no rank {rank}. State the size of the whole job.")
    return store, rank, size


def _compare_numbers(here: world.World, rank: int, size: int, is_replacement: bool) -> None:
    if is_replacement and rank < 0 and os.environ.get("RANK", "").isdecimal():
        rank = int(os.environ["RANK"])
    if rank in (-1, here.rank) and size in (-1, here.size):
        return
    truth = f"MPI made this process rank {here.rank} of {here.size}"
    # A program that states a real size may share out its data by these numbers. A size of 0 or 1
    # is a placeholder, as in PyTorch's tutorial.
    if is_replacement or size > 1 or (here.is_bootstrapped and size):
        raise RuntimeError(
            f"The program takes this process for rank {rank if rank >= 0 else here.rank} of "
            f"{size if size > 0 else here.size}, but {truth}. Start it with `pytorch-mpi run` or "
            "torchrun, with as many hosts and ranks as it expects. If it passes fixed numbers, "
            "leave out rank= and world_size=, and use dist.get_rank() and get_world_size()."
        )
    warnings.warn(
        f"rank={rank} and world_size={size} are ignored: {truth}. Use dist.get_rank() and "
        "get_world_size().",
        stacklevel=5,
    )
