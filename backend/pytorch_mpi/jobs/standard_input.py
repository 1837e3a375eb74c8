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
_STDIN = 0


class Replay:
    def __init__(self) -> None:
        """With a terminal, each attempt gets the input as it is."""
        self._start: int | None = None
        self._is_stream = False
        self._blocks: list[bytes] = []
        self._bytes_read = 0
        self._reading = threading.Lock()
        with suppress(OSError):
            mode = os.fstat(_STDIN).st_mode
            self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
            self._start = os.lseek(_STDIN, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None

    @property
    def is_possible(self) -> bool:
        return self._bytes_read <= MAX_KEPT_BYTES

    @contextmanager
    def for_attempt(self) -> Iterator[int]:
        if self._start is not None:
            os.lseek(_STDIN, self._start, os.SEEK_SET)
        if not self._is_stream:
            yield _STDIN
            return
        its_end, own_end = os.pipe()
        threading.Thread(target=self._feed, args=[own_end], daemon=True).start()
        try:
            yield its_end
        finally:
            os.close(its_end)

    def _feed(self, target: int) -> None:
        with suppress(BrokenPipeError, ConnectionError), open(target, "wb") as pipe:
            for index in itertools.count():
                if not (block := self._block(index)):
                    return
                pipe.write(block)
                pipe.flush()
                # After `is_possible` was asked, an ended attempt may still read one block.
                if self._bytes_read > MAX_KEPT_BYTES + _BLOCK_BYTES:
                    self._blocks[index] = b""

    def _block(self, index: int) -> bytes:
        """An earlier attempt may still be waiting for this block, and then keeps it for us."""
        if index == len(self._blocks):
            with self._reading:
                if index == len(self._blocks):
                    select.select([_STDIN], [], [])
                    self._blocks.append(os.read(_STDIN, _BLOCK_BYTES))
                    self._bytes_read += len(self._blocks[-1])
        return self._blocks[index]
