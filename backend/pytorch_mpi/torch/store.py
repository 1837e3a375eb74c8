"""Where the default group's store listens, and how other ranks find it."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from types import ModuleType
from typing import Any

from pytorch_mpi import settings
from pytorch_mpi.agent import interfaces, listeners, probes
from pytorch_mpi.cluster.records import LOOPBACK
from pytorch_mpi.planning import networks
from pytorch_mpi.planning.routes import TCP_INTERFACES


def choose_address(rank: int, all_gather: Callable[[object], list[Any]]) -> tuple[str, str | None]:
    """For a job whose launcher has chosen no network. Every rank must call it.

    Return the address to listen on, which is empty for all, and the one that this rank reaches.
    """
    wanted = settings.network() or os.environ.get(TCP_INTERFACES, "").split(",")[0]
    found, named = zip(*all_gather([interfaces.find(), wanted]), strict=True)
    # By the first rank on each, since those of one host have the same interfaces.
    hosts = {found.index(own): own for own in found}
    ranked = networks.candidates(networks.usable(hosts, None))
    with suppress(ValueError):  # Open MPI says what is wrong with its own setting.
        ranked[:0] = networks.candidates(networks.usable(hosts, named[0]))
    reached = None
    for address in dict.fromkeys(end.address for end in [*(ends[0] for ends in ranked), *found[0]]):
        with ExitStack() as stack:
            offered = None
            if rank == 0:
                listener = listeners.Listener(address, probes.send_zeros)
                offered = stack.enter_context(closing(listener)).endpoint
            obstacle = probes.find_obstacle(all_gather(offered)[0])
            if not any(all_gather(obstacle)):
                return address, address
        reached = reached or (None if obstacle else address)
    # Where the hosts are cabled in pairs, each reaches another address.
    return ("", reached) if all(all_gather(reached)) else (LOOPBACK.address, None)


def serve(native: ModuleType, address: str) -> int:
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    native.serve_store(listener.detach(), address or LOOPBACK.address, port)
    return port


def open_lazily(native: ModuleType, host: str | None, port: int, timeout: timedelta) -> object:
    def find_host(_: timedelta) -> str:
        if not host:
            raise RuntimeError(
                "Cannot reach the store on rank 0, at any of its addresses. Allow TCP between the "
                f"machines, set {settings.NETWORK}, or pass your own store= to init_process_group."
            )
        return host

    return native.open_store(find_host, port, timeout)
