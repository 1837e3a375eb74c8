"""Passes a job's output on from a thread, so that a slow reader cannot hold its supervision up."""

import queue
import threading
from collections.abc import Callable, Iterable
from typing import IO, NamedTuple

# ssh's master process may keep mpirun's pipe open for good.
_PIPE_SECONDS = 0.5
STDOUT, STDERR = 1, 2


class Chunk(NamedTuple):
    # None for the launcher and mpirun.
    rank: int | None
    stream: int
    data: bytes


class Printer:
    def __init__(self, write: Callable[[Chunk], None], mpirun: IO[bytes]) -> None:
        self._write = write
        self._waiting: queue.Queue[tuple[Chunk, Callable[[], None]] | None] = queue.Queue()
        self._reader = threading.Thread(target=self._read, args=[mpirun], daemon=True)
        self._writer = threading.Thread(target=self._print, daemon=True)
        self._reader.start()
        self._writer.start()

    def add(self, chunk: Chunk, on_printed: Callable[[], None] = lambda: None) -> None:
        self._waiting.put((chunk, on_printed))

    def finish(self, seconds: float | None) -> None:
        self._reader.join(_PIPE_SECONDS)
        self._waiting.put(None)
        self._writer.join(seconds)

    def _read(self, mpirun: IO[bytes]) -> None:
        with mpirun:
            for line in mpirun:
                # Its messages may end in a NUL, for which grep would take the log for binary.
                self.add(Chunk(None, STDERR, line.replace(b"\0", b"")))

    def _print(self) -> None:
        for chunk, on_printed in iter(self._waiting.get, None):
            self._write(chunk)
            on_printed()


def lines_of(chunks: Iterable[Chunk]) -> list[bytes]:
    """Each stream's lines come together, so that none is cut by another's."""
    streams: dict[tuple[int | None, int], bytearray] = {}
    for rank, stream, data in chunks:
        streams.setdefault((rank, stream), bytearray()).extend(data)
    return [line for data in streams.values() for line in bytes(data).splitlines(keepends=True)]
