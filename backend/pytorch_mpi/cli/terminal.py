"""Prints a job's output as it comes, or from its log."""

import os
import re
import select
import threading

from pytorch_mpi.jobs.printing import Chunk

# A progress bar starts its line anew after a carriage return.
_PIECE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


class Terminal:
    def __init__(self, *, is_tagged: bool) -> None:
        self._is_tagged = is_tagged
        # By stream, the rank that is within a line there, and whether that line has its tag.
        self._unfinished: dict[int, tuple[int | None, bool]] = {}
        self._lock = threading.Lock()

    def write(self, chunk: Chunk) -> None:
        with self._lock:
            data = memoryview(self._tag(chunk) if self._is_tagged else chunk.data)
            while data:
                try:
                    data = data[os.write(chunk.stream, data) :]
                except BlockingIOError:  # Another program may have set that for the terminal.
                    select.select([], [chunk.stream], [])

    def _tag(self, chunk: Chunk) -> bytes:
        owner, has_tag = self._unfinished.pop(chunk.stream, (chunk.rank, False))
        tagged = bytearray(b"" if owner == chunk.rank else b"\n")
        has_tag &= owner == chunk.rank
        for piece in _PIECE.findall(chunk.data):
            if chunk.rank is not None and not has_tag and piece != b"\r":
                tagged += b"[%d] " % chunk.rank
            tagged += piece
            has_tag = not piece.endswith((b"\r", b"\n"))
        if not chunk.data.endswith(b"\n"):
            self._unfinished[chunk.stream] = chunk.rank, has_tag
        return bytes(tagged)
