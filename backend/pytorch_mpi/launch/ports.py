"""Opens the kinds of port that a job uses, and tries those of other nodes."""

import random
import socket
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

# Long enough for a lost first packet to be sent again twice.
CONNECT_SECONDS = 3.5

_MPI_PORTS = range(1024, 2048)
# Below the kernel's own choices, so that no connection takes it before rank 0 does.
_MASTER_PORTS = range(20_000, 30_000)
_ANY_PORT = (0,)


def listen() -> list[socket.socket]:
    """Return listeners for MASTER_PORT, for Open MPI's TCP layer, and for mpirun and Gloo."""
    master_ports = random.sample(_MASTER_PORTS, 100)
    return [_listen_on_one_of(ports) for ports in (master_ports, _MPI_PORTS, _ANY_PORT)]


def try_all(endpoints: Sequence[tuple[str, int]]) -> list[str | None]:
    """Return why each cannot be reached, or None if it can."""
    with ThreadPoolExecutor(max_workers=len(endpoints) or 1) as pool:
        return list(pool.map(_try_one, endpoints))


def _listen_on_one_of(ports: Iterable[int]) -> socket.socket:
    for port in ports:
        with suppress(OSError):
            # Nothing accepts, so every trial stays in the backlog.
            return socket.create_server(("", port), backlog=socket.SOMAXCONN)
    raise OSError("no TCP port is free")


def _try_one(endpoint: tuple[str, int]) -> str | None:
    try:
        socket.create_connection(endpoint, CONNECT_SECONDS).close()
    except OSError as error:
        return error.strerror or "no answer"
    return None
