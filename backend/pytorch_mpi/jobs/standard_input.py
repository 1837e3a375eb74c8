"""Gives each attempt of a job the launcher's standard input from its start.

mpirun reads ahead, so a restarted job would otherwise take the rest for the whole.
"""

import itertools
import os
import select
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MAX_KEPT_BYTES = 64 << 20
_BLOCK_BYTES = 64 << 10


class Replay:
    def __init__(self, descriptor: int | None) -> None:
        """Without a descriptor, or with a terminal, each attempt gets the input as it is."""
        self._descriptor = descriptor
        self._start: int | None = None
        self._is_stream = False
        self._blocks: list[bytes] = []
        self._bytes_read = 0
        self._reading = threading.Lock()
        if descriptor is not None:
            with suppress(OSError):
                mode = os.fstat(descriptor).st_mode
                self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
                self._start = os.lseek(descriptor, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None

    @property
    def is_possible(self) -> bool:
        return self._bytes_read <= MAX_KEPT_BYTES

    @contextmanager
    def for_attempt(self) -> Iterator[int | None]:
        if self._descriptor is None or not self._is_stream:
            if self._descriptor is not None and self._start is not None:
                os.lseek(self._descriptor, self._start, os.SEEK_SET)
            yield self._descriptor
            return
        its_end, own_end = os.pipe()
        threading.Thread(target=self._feed, args=[self._descriptor, own_end], daemon=True).start()
        try:
            yield its_end
        finally:
            os.close(its_end)

    def _feed(self, source: int, target: int) -> None:
        with suppress(BrokenPipeError, ConnectionError), open(target, "wb") as pipe:
            for index in itertools.count():
                if not (block := self._block(source, index)):
                    return
                pipe.write(block)
                pipe.flush()
                # After `is_possible` was asked, an ended attempt may still read one block.
                if self._bytes_read > MAX_KEPT_BYTES + _BLOCK_BYTES:
                    self._blocks[index] = b""

    def _block(self, source: int, index: int) -> bytes:
        """An earlier attempt may still be waiting for this block, and then keeps it for us."""
        if index == len(self._blocks):
            with self._reading:
                if index == len(self._blocks):
                    select.select([source], [], [])
                    self._blocks.append(os.read(source, _BLOCK_BYTES))
                    self._bytes_read += len(self._blocks[-1])
        return self._blocks[index]
