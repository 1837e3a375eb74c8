"""Sends the launcher what the ranks print, in whole lines where they print such."""

import os
import select
import threading
import time
from collections.abc import Sequence

from pytorch_mpi.agent.calls import tell
from pytorch_mpi.cluster.records import Output

_MOST_BYTES = 64 << 10
# Beyond so many that the launcher has not printed yet, the ranks wait, as they would for a pipe.
_MOST_MESSAGES = 16
# For the rest of a line. A prompt or a progress bar has none.
_LINE_SECONDS = 0.2
_DRAINING_SECONDS = 1


class Forwarder:
    def __init__(self) -> None:
        self._room = threading.Semaphore(_MOST_MESSAGES)
        self._threads: list[threading.Thread] = []

    def add(self, rank: int, descriptors: Sequence[int]) -> None:
        """They are the rank's stdout and stderr, and then those that mpirun gave it."""
        for stream, source, mpiruns in zip((1, 2), descriptors[:2], descriptors[2:], strict=False):
            arguments = (rank, stream, source, mpiruns)
            thread = threading.Thread(target=self._forward, args=arguments, daemon=True)
            thread.start()
            self._threads.append(thread)

    def acknowledge(self) -> None:
        self._room.release()

    def drain(self) -> None:
        """The ranks have ended, so no more is left than their pipes hold."""
        self._room.release(_MOST_MESSAGES * (1 + len(self._threads)))
        deadline = time.monotonic() + _DRAINING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _forward(self, rank: int, stream: int, source: int, mpiruns: int) -> None:
        readable, data = select.poll(), b""
        readable.register(source, select.POLLIN)
        while data or readable.poll():
            self._room.acquire()
            deadline = time.monotonic() + _LINE_SECONDS
            while len(data) < _MOST_BYTES:
                patience = 0 if data.endswith(b"\n") else max(0, deadline - time.monotonic())
                if not (more := readable.poll(1000 * patience) and _read(source)):
                    break
                data += more
            if not data:
                self._room.release()
                break
            end = data.rfind(b"\n") + 1 or len(data)
            tell(Output(rank, stream, data[:end].decode("latin-1")))
            data = data[end:]
        os.close(source)
        # mpirun waits for this, so a job is not over before all its output is on the way.
        os.close(mpiruns)


def _read(source: int) -> bytes:
    try:
        return os.read(source, _MOST_BYTES)
    except OSError:  # That is how a terminal ends.
        return b""
