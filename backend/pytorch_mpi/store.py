"""Where the default group's store listens, and how other ranks find it."""

import contextlib
import socket
from datetime import timedelta
from types import ModuleType

# Rank 0's addresses, and a port.
Address = tuple[list[str], int]

LOOPBACK = "127.0.0.1"
_SECONDS_FOR_EACH_TRY = (0.25, 5.0)


def serve(native: ModuleType, host: str | None) -> Address:
    """Listen on that address, or else on all."""
    listener = socket.create_server((host or "", 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    native.serve_store(listener.detach(), host or LOOPBACK, port)
    return [host] if host else _own_addresses(), port


def open_lazily(native: ModuleType, address: Address, timeout: timedelta) -> object:
    return native.open_store(lambda limit: _find_reachable(address, limit), address[1], timeout)


def _own_addresses() -> list[str]:
    from pytorch_mpi.launch import interfaces  # Up front it would slow `import torch` down.

    return [interface.address for interface in interfaces.find()]


def _find_reachable(address: Address, timeout: timedelta) -> str:
    hosts, port = address
    if hosts == [LOOPBACK]:
        return LOOPBACK
    # Bridges such as docker0 and l4tbr0 have the same address on every machine. Those go last: they
    # are right only for a rank on the store's own machine, which the others suit as well.
    hosts = sorted(hosts, key=_own_addresses().__contains__)
    for seconds in _SECONDS_FOR_EACH_TRY:
        for host in hosts:
            with contextlib.suppress(OSError):
                patience = min(seconds, timeout.total_seconds() or seconds)
                socket.create_connection((host, port), patience).close()
                return host
    raise RuntimeError(
        f"Cannot reach the store on rank 0, at port {port} of any of its addresses: "
        f"{' '.join(hosts)}. Allow TCP between the machines, or pass your own store= to "
        "init_process_group."
    )
