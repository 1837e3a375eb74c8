"""TCP ports on one address, which serve only callers that have their key."""

import hmac
import secrets
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

from pytorch_mpi.agent.calls import in_background
from pytorch_mpi.cluster.records import Endpoint

# Long enough for a lost packet to be sent again twice.
CONNECT_SECONDS = 3.5


class Listener:
    def __init__(
        self, address: str, serve: Callable[[socket.socket], None], ports: Iterable[int] = ()
    ) -> None:
        """Take the first of the ports that is free, or else any."""
        self._socket, self._serve = bind(address, ports), serve
        self._socket.listen(socket.SOMAXCONN)
        self.endpoint = Endpoint(address, self._socket.getsockname()[1], secrets.token_hex(16))
        in_background(self._accept)

    def close(self) -> None:
        with self._socket, suppress(OSError):
            # Otherwise the thread that accepts would keep the port open.
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                in_background(self._admit, self._socket.accept()[0])

    def _admit(self, caller: socket.socket) -> None:
        key = self.endpoint.key.encode()
        with suppress(OSError), caller:
            caller.settimeout(2 * CONNECT_SECONDS)
            if hmac.compare_digest(caller.recv(len(key)), key):
                self._serve(caller)


def bind(address: str, ports: Iterable[int]) -> socket.socket:
    bound = socket.socket()
    for port in ports:
        with suppress(OSError):
            bound.bind((address, port))
            return bound
    bound.bind((address, 0))
    return bound


def connect(endpoint: Endpoint, seconds: float = CONNECT_SECONDS) -> socket.socket:
    line = socket.create_connection((endpoint.address, endpoint.port), seconds)
    line.sendall(endpoint.key.encode())
    return line
