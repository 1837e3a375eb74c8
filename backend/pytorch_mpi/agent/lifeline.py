"""A silent TCP connection between two hosts of a job, which breaks when either is cut off.

The two kernels probe each other. They answer however busy their processes are, so a host that swaps
is not taken for lost, and neither is a launcher that is suspended.
"""

import socket
import sys
from collections.abc import Callable

from pytorch_mpi.agent import listeners
from pytorch_mpi.agent.calls import in_background
from pytorch_mpi.cluster.records import Endpoint

Handler = Callable[[], None]

# Of tcpi_last_ack_recv, in milliseconds, in Linux's struct tcp_info.
_LAST_ACK_OFFSET = 56


def offer(address: str, seconds: int, on_break: Handler) -> Endpoint:
    """`on_break` is not called if the other end is closed."""

    def serve(line: socket.socket) -> None:
        listener.close()
        _hold(line, seconds, on_break, lambda: None)

    listener = listeners.Listener(address, serve)
    return listener.endpoint


def connect(
    endpoint: Endpoint, seconds: int, on_break: Handler, on_close: Handler = lambda: None
) -> socket.socket:
    """Shut the result down to end it."""
    line = listeners.connect(endpoint, 2 * listeners.CONNECT_SECONDS)
    in_background(_hold, line, seconds, on_break, on_close)
    return line


def is_answering(line: socket.socket) -> bool:
    """Whether the other kernel has answered one of the last two probes."""
    info = line.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_ACK_OFFSET + 4)
    return int.from_bytes(info[_LAST_ACK_OFFSET:], sys.byteorder) < 2500


def _hold(line: socket.socket, seconds: int, on_break: Handler, on_close: Handler) -> None:
    try:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            line.setsockopt(socket.IPPROTO_TCP, option, 1)
        # It takes the place of the count of probes.
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)
        line.settimeout(None)
        line.recv(1)
        on_close()
    except OSError:
        on_break()
