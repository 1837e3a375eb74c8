"""A channel in a folder, which may be shared with builds and other publishers."""

import io
from pathlib import Path

from mpiforge.base import files
from mpiforge.channel import Channel
from mpiforge.errors import InputError
from mpiforge.progress import ShowLine, megabytes
from mpiforge.remote.store import Document, Store

_WAITING = "waiting for a writer"


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file", "Pass a folder.")
        self.address = str(root)
        self._root = root

    def names(self) -> set[str]:
        paths = (*self._root.glob("[!.]*"), *self._root.glob("[!.]*/[!.]*"))
        return {str(path.relative_to(self._root)) for path in paths if path.is_file()}

    def _copy(self, name: str, file: io.BufferedIOBase, show: ShowLine) -> str | None:
        try:
            _copy_blocks(self._root / name, file, show)
        except FileNotFoundError:
            return None
        return ""

    def sha256(self, name: str, under: Path) -> str | None:
        return files.sha256(self._root / name) if (self._root / name).is_file() else None

    def upload(self, name: str, original: Path, show: ShowLine, *, overwrite: bool) -> bool:
        with Channel(self._root).lock(_WAITING):
            if (self._root / name).exists() and not overwrite:
                return False
            with files.replacing(self._root / name) as partial, partial.open("wb") as file:
                _copy_blocks(original, file, show)
        return True

    def swap(self, name: str, data: bytes, old: Document | None) -> bool:
        with Channel(self._root).lock(_WAITING):
            if self.read(name) != old:
                return False
            with files.replacing(self._root / name) as partial:
                partial.write_bytes(data)
        return True

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)


def _copy_blocks(original: Path, file: io.BufferedIOBase, show: ShowLine) -> None:
    with original.open("rb") as source:
        while block := source.read(1 << 22):
            file.write(block)
            show(megabytes(file.tell()))
