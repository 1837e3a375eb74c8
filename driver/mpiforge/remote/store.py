"""What publishing and reuse need of a place. Names are relative, as in `noarch/repodata.json`."""

import io
import random
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpiforge.base import files
from mpiforge.channel import Entry, repodata
from mpiforge.channel.records import RECORD_SUFFIX, Record, parse_record
from mpiforge.errors import InputError, MpiforgeError
from mpiforge.progress import ShowLine

_MAX_RACES = 30
_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class Document:
    data: bytes
    # Tells a store whether the file has changed since it was read.
    version: str = ""


class ReadableChannel(ABC):
    address: str

    @abstractmethod
    def names(self) -> set[str]:
        """Return the files at the top and in each subdir."""

    @abstractmethod
    def _copy(self, name: str, file: io.BufferedIOBase, show: ShowLine) -> str | None:
        """Return the file's version, which may be empty, or None if there is no such file."""

    def read(self, name: str) -> Document | None:
        data = io.BytesIO()
        version = self._copy(name, data, lambda line: None)
        return None if version is None else Document(data.getvalue(), version)

    def download(self, name: str, destination: Path, show: ShowLine = lambda line: None) -> bool:
        """Return False if there is no such file."""
        with destination.open("wb") as file:
            return self._copy(name, file, show) is not None

    def records(self, names: Collection[str]) -> list[Record]:
        """Return the records among `names`, oldest first. Some may have no package."""
        wanted = sorted(name for name in names if name.endswith(RECORD_SUFFIX) and "/" in name)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            found = filter(None, pool.map(self._record, wanted))
            return sorted(found, key=lambda record: record.build_number)

    def _record(self, name: str) -> Record | None:
        if not (document := self.read(name)):
            return None
        record = parse_record(document.data, f"{self.address}/{name}")
        # Its fields decide where a download is written.
        if record.record_name != name:
            raise InputError(
                f"{self.address}/{name} describes another package", "Restore it, or delete it."
            )
        return record

    def entries(self, subdirs: Iterable[str]) -> dict[str, Any]:
        """Return the index entries of these subdirs, each under its package's name."""
        found: dict[str, Any] = {}
        for subdir in subdirs:
            name = repodata.name_in(subdir)
            if document := self.read(name):
                index = repodata.parse(document.data, subdir, f"{self.address}/{name}")
                found |= {f"{subdir}/{file}": e for file, e in repodata.entries(index).items()}
        return found

    def sha256(self, name: str, under: Path) -> str | None:
        """Hash a published file, in a temporary folder `under` another."""
        under.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="compare-", dir=under) as scratch:
            copy = Path(scratch, "copy")
            return files.sha256(copy) if self.download(name, copy) else None


class Store(ReadableChannel):
    """A channel that several publishers can write at once. Each write is atomic."""

    @abstractmethod
    def upload(self, name: str, original: Path, show: ShowLine, *, overwrite: bool) -> bool:
        """Return False, changing nothing, if the name is taken and may not be overwritten."""

    @abstractmethod
    def swap(self, name: str, data: bytes, old: Document | None) -> bool:
        """Return False, changing nothing, if the file is no longer `old`."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def is_intact(self, name: str, entry: Entry, scratch: Path) -> bool:
        """Whether the file holds what its index entry describes."""
        return bool(self.sha256(name, scratch) == entry["sha256"])

    def pixi_setup(self) -> list[list[str]]:
        """Return the commands without which pixi would not find this place."""
        return []


def update(store: Store, name: str, change: Callable[[bytes | None], bytes | None]) -> bool:
    """Rewrite a file without losing another's write. `change` returns None to leave it."""
    for race in range(_MAX_RACES):
        old = store.read(name)
        if (data := change(old.data if old else None)) is None:
            return False
        if store.swap(name, data, old):
            return True
        time.sleep(random.uniform(0, 0.05 * (race + 1)))
    raise MpiforgeError(
        f"cannot update {store.address}/{name}",
        f"It had changed before each of {_MAX_RACES} tries.",
        "Publish again when the other publishers have finished.",
    )
