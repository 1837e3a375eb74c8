"""Times a TCP stream between two agents."""

import socket
import threading
import time
from contextlib import suppress

from pytorch_mpi.launch.ports import CONNECT_SECONDS

_BLOCK_BYTES = 1 << 20
# Part of the time goes to TCP's slow start and a shaper's burst, and is not counted.
_WARM_UP_SHARE = 0.25


def offer(address: str) -> int:
    """Return a port that sends zeros to its first caller, until that one hangs up."""
    listener = socket.create_server((address, 0))
    listener.settimeout(2 * CONNECT_SECONDS)

    def send() -> None:
        block = bytes(_BLOCK_BYTES)
        with suppress(OSError), listener, listener.accept()[0] as connection:
            connection.settimeout(CONNECT_SECONDS)
            while True:
                connection.sendall(block)

    port: int = listener.getsockname()[1]
    threading.Thread(target=send, daemon=True).start()
    return port


def measure(address: str, port: int, seconds: float) -> float:
    """Return the Mb/s that an offered port delivers, or 0 if the stream fails."""
    try:
        with socket.create_connection((address, port), CONNECT_SECONDS) as connection:
            _receive(connection, _WARM_UP_SHARE * seconds)
            return _receive(connection, (1 - _WARM_UP_SHARE) * seconds)
    except OSError:
        return 0


def _receive(connection: socket.socket, seconds: float) -> float:
    block = bytearray(_BLOCK_BYTES)
    started, received = time.monotonic(), 0
    while (taken := time.monotonic() - started) < seconds:
        received += connection.recv_into(block)
    return 8e-6 * received / taken
