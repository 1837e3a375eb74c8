"""Where the default group's store listens, and how other ranks find it."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta
from types import ModuleType
from typing import Any

from pytorch_mpi import settings
from pytorch_mpi.agent import interfaces, listeners, probes
from pytorch_mpi.cluster.records import LOOPBACK
from pytorch_mpi.planning import networks
from pytorch_mpi.planning.routes import TCP_INTERFACES

# Rank 0's address, unless it has none that all ranks reach, and a port.
Address = tuple[str | None, int]


def choose_address(rank: int, all_gather: Callable[[object], list[Any]]) -> str | None:
    """For a job whose launcher has chosen no network. Every rank must call it."""
    wanted = settings.network() or os.environ.get(TCP_INTERFACES, "").split(",")[0]
    everyone = all_gather([interfaces.find(), wanted])
    # By the first rank on each, since those of one host have the same interfaces.
    found = [own for own, _ in everyone]
    hosts = {found.index(own): own for own in found}
    named, every = (networks.usable(hosts, each) for each in (everyone[0][1], None))
    for ends in networks.candidates(named) or networks.candidates(every):
        with ExitStack() as stack:
            offered = None
            if rank == 0:
                listener = listeners.Listener(ends[0].address, probes.send_zeros)
                offered = stack.enter_context(closing(listener)).endpoint
            if not any(all_gather(probes.find_obstacle(all_gather(offered)[0]))):
                return ends[0].address
    return None


def serve(native: ModuleType, host: str | None) -> Address:
    listener = socket.create_server((host or LOOPBACK.address, 0), backlog=socket.SOMAXCONN)
    address, port = listener.getsockname()
    native.serve_store(listener.detach(), address, port)
    return host, port


def open_lazily(native: ModuleType, address: Address, timeout: timedelta) -> object:
    def find_host(_: timedelta) -> str:
        if not address[0]:
            raise RuntimeError(
                "Cannot reach the store on rank 0, at any of its addresses. Allow TCP between the "
                f"machines, set {settings.NETWORK}, or pass your own store= to init_process_group."
            )
        return address[0]

    return native.open_store(find_host, address[1], timeout)
