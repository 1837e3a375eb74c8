"""Where a server's first rank is to listen."""

import errno
import hashlib
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.agent.calls import remote


class Address(NamedTuple):
    host: str
    port: int
    # Of a Unix socket, which vLLM then takes instead.
    path: str | None

    def answers(self) -> bool:
        trial, place = self._open()
        with trial:
            return trial.connect_ex(place) == 0

    def claim(self) -> socket.socket:
        """Raise unless it is free. Other servers of ours keep away while the result is open.

        vLLM listens only once it has loaded its model, and until then anyone could bind its port.
        """
        name = hashlib.sha256(os.fsencode(self.path or str(self.port))).hexdigest()[:16]
        trial, place = self._open()
        with trial, ExitStack() as stack:
            lock = stack.enter_context(socket.socket(socket.AF_UNIX))
            lock.bind(f"\0pytorch-mpi-server-{name}")
            if self.path and Path(self.path).is_socket():
                if self.answers():
                    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
                Path(self.path).unlink()  # A server that was killed has left it.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(place)
            if self.path:
                Path(self.path).unlink()
            stack.pop_all()
        return lock

    def _open(self) -> tuple[socket.socket, str | tuple[str, int]]:
        if self.path:
            return socket.socket(socket.AF_UNIX), self.path
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.socket(family), (self.host, self.port)


@remote
def try_address(host: str, port: int, path: str | None) -> str | None:
    """Say why a server could not listen there, if it could not."""
    try:
        Address(host, port, path).claim().close()
    except (OSError, TypeError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None
