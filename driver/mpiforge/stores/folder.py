"""A channel in a folder, which may be shared with builds and other publishers."""

import shutil
from collections.abc import Callable
from pathlib import Path

from mpiforge import files
from mpiforge.channel import Channel
from mpiforge.errors import InputError
from mpiforge.indexes import Entry
from mpiforge.progress import ShowLine, megabytes
from mpiforge.stores.base import Document


class FolderStore:
    def __init__(self, root: Path, on_wait: Callable[[], None] = lambda: None) -> None:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file", "Pass a folder.")
        self.address = str(root)
        self._root = root
        self._on_wait = on_wait

    def names(self) -> set[str]:
        paths = (*self._root.glob("[!.]*"), *self._root.glob("[!.]*/[!.]*"))
        return {str(path.relative_to(self._root)) for path in paths if path.is_file()}

    def read(self, name: str) -> Document | None:
        try:
            return Document((self._root / name).read_bytes())
        except FileNotFoundError:
            return None

    def download(self, name: str, destination: Path, show: ShowLine) -> bool:
        if not (self._root / name).is_file():
            return False
        shutil.copyfile(self._root / name, destination)
        return True

    def create(self, name: str, original: Path, show: ShowLine) -> bool:
        with Channel(self._root).lock(self._on_wait):
            if (self._root / name).exists():
                return False
            self._write(name, original, show)
        return True

    def is_intact(self, name: str, entry: Entry, scratch: Path) -> bool:
        return bool(files.sha256(self._root / name) == entry["sha256"])

    def restore(self, name: str, original: Path, show: ShowLine) -> None:
        with Channel(self._root).lock(self._on_wait):
            self._write(name, original, show)

    def _write(self, name: str, original: Path, show: ShowLine) -> None:
        with (
            files.replacing(self._root / name) as partial,
            original.open("rb") as source,
            partial.open("wb") as copy,
        ):
            while block := source.read(1 << 22):
                copy.write(block)
                show(megabytes(copy.tell()))

    def swap(self, name: str, data: bytes, old: Document | None) -> bool:
        with Channel(self._root).lock(self._on_wait):
            if self.read(name) != old:
                return False
            with files.replacing(self._root / name) as partial:
                partial.write_bytes(data)
        return True

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def pixi_setup(self) -> list[list[str]]:
        return []
