"""This process's place in the MPI job. MPI starts once, and outlives every process group."""

import os
import socket
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch.distributed as dist

from pytorch_mpi import mpi_installation, settings
from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import LOOPBACK
from pytorch_mpi.torch import (
    agent_link,
    callback_order,
    cuda_startup,
    device_synchronization,
    exiting,
    extension,
    flight_recorder,
    origin,
    store,
)
from pytorch_mpi.torch.patches import replacement


class World:
    # Whether a launcher without MPI has started the processes.
    is_bootstrapped = False

    def __init__(
        self,
        native: ModuleType,
        chosen: settings.Settings,
        timeout: timedelta,
        address: str | None,
        cables: list[str],
    ) -> None:
        """Share the store's address and compare settings. Every rank must do this.

        `address` is this rank's on the job's network, if that is known. `cables` names its host's.
        """
        self._native = native
        self._settings = chosen
        self._stores_opened = 0
        self.rank: int = native.rank()
        self.size: int = native.size()

        def all_gather(value: object) -> list[Any]:
            texts = native.all_gather_text(protocol.encode(value).decode(), timeout)
            return [protocol.decode(text.encode()) for text in texts]

        detail = dist.get_debug_level() == dist.DebugLevel.DETAIL
        first, *others = all_gather(LOOPBACK.address if native.is_one_machine() else address)
        listening, address = first, first
        if not (first and all(others)):
            listening, address = store.choose_address(self.rank, all_gather)
        self._store_host = address
        report = {
            "variables": chosen.shared()
            | {"TORCH_DISTRIBUTED_DEBUG": "DETAIL" if detail else "OFF"},
            "store": store.serve(native, listening) if self.rank == 0 else None,
            "name": os.urandom(8).hex(),
            "host": socket.gethostname(),
            "machine": native.machine(),
            "cables": cables,
            "nccl": replacement.own_fault(),
        }
        reports = all_gather(report)
        settings.require_agreement([each["variables"] for each in reports])
        replacement.faults_heard.extend(each["nccl"] for each in reports if each["nccl"])
        if any(each["cables"] for each in reports):
            native.start_relay(*([each[key] for each in reports] for key in ("machine", "cables")))
        self._store_port = reports[0]["store"]
        self.name: str = reports[0]["name"]
        hosts = [each["host"] for each in reports]
        native.start_diagnosis(hosts, os.fsencode(flight_recorder.file_prefix(self.name)))

    def open_store(self, timeout: timedelta) -> object:
        """Return a store without the keys of any earlier default group."""
        self._stores_opened += 1
        shared = store.open_lazily(self._native, self._store_host, self._store_port, timeout)
        return dist.PrefixStore(f"default_pg_{self._stores_opened}", shared)

    def make_group(
        self, ranks: Sequence[int], timeout: timedelta, named: replacement.NamedBackends
    ) -> object:
        """Return a c10d backend for these ranks, or for all if none are given."""
        return self._native.make_group(
            ranks,
            timeout,
            chunk_bytes=self._settings.chunk_bytes,
            direct_device_path=self._settings.device_path == "direct",
            streams_wait=self._settings.device_wait == "stream",
            log=self._settings.log,
            compression=getattr(self._native.Compression, settings.compression()),
            cpu_as_nccl=named.cpu == "nccl",
            accelerator_as_nccl=named.accelerator == "nccl",
        )


_world: World | None = None


def has_started() -> bool:
    return _world is not None


def has_open_mpi_5() -> bool:
    extension.load()
    find = mpi_installation.find_loaded
    return bool(find("libopen-pal")) and not find("libopen-rte")


def is_available() -> bool:
    if has_started():
        return True
    if origin.find().is_child_of_a_rank:
        return False  # Libraries then name Gloo, in whose place ours can connect such children.
    # Under torchrun, libraries that prefer MPI have chosen Gloo so far, and must keep that.
    keeps_gloo = origin.find().unavailable_reason() and "gloo" not in (settings.replaces() or ())
    return not keeps_gloo


def join(timeout: timedelta, world_size: int = -1) -> World:
    """Return the world, starting MPI at the first call. The program expects `world_size`."""
    if _world is None and (reason := origin.find().unavailable_reason(world_size)):
        raise RuntimeError(reason)
    here = _world or _start(nullcontext(), timeout)
    is_singleton = here.size == 1 and not here.is_bootstrapped
    if is_singleton and (reason := origin.find().singleton_error(world_size)):
        raise RuntimeError(reason)
    return here


def bootstrap(workers_store: Any, rank: int, size: int, timeout: timedelta) -> World:
    """Start MPI among the workers of another launcher. Each keeps its rank."""
    from pytorch_mpi.workers import as_mpi_rank  # Most of the launcher comes with it.

    mpi4py = sys.modules.get("mpi4py.MPI")
    if mpi4py and mpi4py.Is_initialized() and max(size, mpi4py.COMM_WORLD.size) > 1:
        raise RuntimeError(
            f"mpi4py has already started MPI in this process, which therefore cannot join these "
            f"{size} workers. Start the job with `pytorch-mpi run`, or import mpi4py later. "
            "Lightning imports it by itself, except under torchrun."
        )
    here = _start(as_mpi_rank(workers_store, rank, size, timeout.total_seconds()), timeout)
    here.is_bootstrapped = True
    if (here.rank, here.size) != (rank, size):
        library = " ".join(mpi_installation.find_loaded("libmpi"))
        raise RuntimeError(
            f"MPI made worker {rank} of {size} its rank {here.rank} of {here.size}. "
            f"Install the mpirun that belongs to {library}, or use `pytorch-mpi run`."
        )
    return here


def _start(as_rank: AbstractContextManager[tuple[int, str] | None], timeout: timedelta) -> World:
    global _world
    chosen = settings.read()
    native = extension.load()
    with cuda_startup.init_cuda_for_mpi(chosen), as_rank as adopted:
        _warn_of_another_mpi()
        lifeline, address = adopted or (None, agent_link.own_address())
        cables = agent_link.own_cables()
        if lifeline is not None:
            native.exit_when_closed(lifeline)
        agent_link.heed_stopping(native)
        native.start(timeout)
    origin.claim_rank()
    callback_order.install(native)
    exiting.install(native)
    device_synchronization.install(native)
    flight_recorder.start(native)
    _world = World(native, chosen, timeout, address, cables)
    agent_link.report_usage(native, _world.rank)
    origin.export_torchruns_names(_world.rank, _world.size)
    return _world


def _warn_of_another_mpi() -> None:
    """Said beforehand, since Open MPI then loses its defaults, or fails and names no cause."""
    for name in mpi_installation.find_misleading_variables():
        sys.stderr.write("pytorch-mpi: warning: {}. {}\n".format(*mpi_installation.explain(name)))
