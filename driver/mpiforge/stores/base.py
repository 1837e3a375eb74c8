"""What publishing and reuse need of a place. Names are relative, as in `noarch/repodata.json`."""

import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mpiforge import files
from mpiforge.errors import MpiforgeError
from mpiforge.indexes import Entry
from mpiforge.progress import ShowLine

_MAX_RACES = 30


@dataclass(frozen=True)
class Document:
    data: bytes
    # Tells a store whether the file has changed since it was read.
    version: str = ""


class Shelf(Protocol):
    """A channel that can be read."""

    address: str

    def names(self) -> set[str]:
        """Return the files at the top and in each subdir."""

    def read(self, name: str) -> Document | None: ...

    def download(self, name: str, destination: Path, show: ShowLine) -> bool:
        """Return False if there is no such file."""


class Store(Shelf, Protocol):
    """A channel that several publishers can write at once. Each write is atomic."""

    def create(self, name: str, original: Path, show: ShowLine) -> bool:
        """Return False, changing nothing, if the name is taken."""

    def is_intact(self, name: str, entry: Entry, scratch: Path) -> bool:
        """Whether the file holds what its index entry describes. A copy may go to `scratch`."""

    def restore(self, name: str, original: Path, show: ShowLine) -> None:
        """Write over a damaged file."""

    def swap(self, name: str, data: bytes, old: Document | None) -> bool:
        """Return False, changing nothing, if the file is no longer `old`."""

    def delete(self, name: str) -> None: ...

    def pixi_setup(self) -> list[list[str]]:
        """Return the commands without which pixi would not find this place."""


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


def sha256_of(shelf: Shelf, name: str, under: Path) -> str | None:
    """Hash a published file, in a temporary folder `under` another."""
    under.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="compare-", dir=under) as scratch:
        copy = Path(scratch, "copy")
        return files.sha256(copy) if shelf.download(name, copy, lambda line: None) else None
