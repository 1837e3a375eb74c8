"""A job's output on the launcher's disk.

Each rank has files of its own, so that one which prints much cannot push out another's error. They
are RANK.PART.jsonl, with `launcher` for the rank of the launcher and mpirun. Each line has a piece
of output as [its number within the job, 1 for stdout or 2 for stderr, its text].
"""

import heapq
import itertools
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pytorch_mpi.jobs.printing import STDERR, Chunk

# A rank's last two parts are kept.
PART_BYTES = 8 << 20
_LAUNCHER = "launcher"
_FILE = re.compile(rf"(\d+|{_LAUNCHER})\.(\d+)\.jsonl")
_GAP = b"pytorch-mpi: [older output is no longer kept]\n"


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers, self._lock = folder, itertools.count(), threading.Lock()
        # By rank, the present part and its size.
        self._parts: dict[int | None, tuple[int, int]] = {}

    def write(self, chunk: Chunk) -> None:
        """After an OSError, it can be called again."""
        with self._lock:
            piece = [next(self._numbers), chunk.stream, chunk.data.decode(errors="surrogateescape")]
            line = f"{json.dumps(piece, ensure_ascii=False)}\n".encode(errors="surrogateescape")
            part, size = self._parts.get(chunk.rank, (0, 0))
            if size + len(line) > PART_BYTES:
                _file(self._folder, chunk.rank, part - 1).unlink(missing_ok=True)
                part, size = part + 1, 0
            path = _file(self._folder, chunk.rank, part)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                # Over the half line that a full disk may have left.
                file.seek(size)
                file.write(line)
            self._parts[chunk.rank] = part, size + len(line)


class Reader:
    def __init__(self, folder: Path, only_rank: int | None = None) -> None:
        self._folder, self._only_rank = folder, only_rank
        # By rank, the part and the offset to go on from.
        self._places: dict[int | None, tuple[int, int]] = {}

    def read_new(self) -> Iterator[Chunk]:
        """Yield what has been written since the last call, in its order."""
        parts: dict[int | None, list[int]] = {}
        for found in filter(None, (_FILE.fullmatch(each.name) for each in self._folder.glob("*"))):
            rank = None if found[1] == _LAUNCHER else int(found[1])
            if self._only_rank in (None, rank):
                parts.setdefault(rank, []).append(int(found[2]))
        readers = (self._read_rank(rank, sorted(numbers)) for rank, numbers in parts.items())
        for _, chunk in heapq.merge(*readers, key=lambda pair: pair[0]):
            yield chunk

    def _read_rank(self, rank: int | None, parts: list[int]) -> Iterator[tuple[int, Chunk]]:
        previous, _ = self._places.get(rank, (0, 0))
        has_previous = previous in parts
        for part in (part for part in parts if part >= previous):
            with suppress(FileNotFoundError), _file(self._folder, rank, part).open("rb") as file:
                if not has_previous:
                    yield -1, Chunk(rank, STDERR, _GAP)
                has_previous = True
                yield from self._read_part(rank, part, file)

    def _read_part(
        self, rank: int | None, part: int, file: BinaryIO
    ) -> Iterator[tuple[int, Chunk]]:
        known_part, offset = self._places.get(rank, (0, 0))
        self._places[rank] = part, file.seek(offset if part == known_part else 0)
        for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
            self._places[rank] = part, file.tell()
            try:
                number, stream, text = json.loads(line.decode(errors="surrogateescape"))
            except ValueError:  # A loss of power leaves zeros.
                continue
            yield number, Chunk(rank, stream, text.encode(errors="surrogateescape"))


def _file(folder: Path, rank: int | None, part: int) -> Path:
    return folder / f"{_LAUNCHER if rank is None else rank}.{part}.jsonl"
