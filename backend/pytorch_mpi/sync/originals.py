"""Reads the launcher's files, each only if it has changed since the last sync."""

import json
import os
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.agent.files import manifest
from pytorch_mpi.agent.files.manifest import BYTECODE
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import sanitize
from pytorch_mpi.sync.files import Tree, parent_of, parents_within

_CACHE_VERSION = 1


class Original(NamedTuple):
    digest: str
    mode: int
    size: int
    stamp: str


class Originals:
    def __init__(self, tree: Tree, progress: Callable[[int], None]) -> None:
        self.tree = tree
        root = str(tree.root)
        name = f"{os.uname().nodename}.{manifest.digest_text(root)}.json"
        self._file = Path.home() / manifest.FOLDER / name
        # By path: the stamp, the digest, and what Python knows a source file by.
        self._cache: dict[str, list[str]] = {}
        self._lock = threading.Lock()
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._file.read_bytes())
            self._cache = saved["files"] if saved["version"] == _CACHE_VERSION else {}

        paths = [f"{root}/{name}" for name in tree.files]
        self.wanted = self.read(paths, progress)
        folders = {root, *map(parent_of, self.wanted)}
        folders.update(*(parents_within(folder, root) for folder in list(folders)))
        self.wanted |= dict.fromkeys(folders, _FOLDER)
        self.folders = [path for path, original in self.wanted.items() if original is _FOLDER]
        facts = sorted(f"{path} {each.digest} {each.mode}" for path, each in self.wanted.items())
        self.fingerprint = manifest.digest_text("\0".join([str(tree.is_environment), *facts]))

    def read(
        self, paths: Iterable[str], progress: Callable[[int], None] = lambda _: None
    ) -> dict[str, Original]:
        """Leave out what is gone, and what is no file, link or folder."""
        found, unread = {}, {}
        with self._lock:
            for path in paths:
                try:
                    status = os.lstat(path)
                    if stat.S_ISDIR(status.st_mode):
                        found[path] = _FOLDER
                    elif stat.S_ISLNK(status.st_mode):
                        target = os.readlink(path)  # noqa: PTH115
                        found[path] = _original(manifest.digest_link(target), status)
                    elif (cached := self._cache.get(path)) and cached[0] == _stamp(status):
                        found[path] = _original(cached[1], status)
                    elif stat.S_ISREG(status.st_mode):
                        unread[path] = status
                except (FileNotFoundError, NotADirectoryError):
                    continue
            if unread:
                try:
                    found |= self._digest(unread, progress)
                finally:
                    self._save()
        return found

    def have_changed(self, paths: Iterable[str]) -> list[str]:
        """Return those that are no longer what `wanted` says."""

        def has_changed(path: str) -> bool:
            try:
                status = os.lstat(path)
            except OSError:
                return True
            stamp = manifest.NO_STAMP if stat.S_ISDIR(status.st_mode) else _stamp(status)
            return stamp != self.wanted[path].stamp

        return list(filter(has_changed, paths))

    def _digest(
        self, unread: dict[str, os.stat_result], progress: Callable[[int], None]
    ) -> dict[str, Original]:
        time.sleep(manifest.seconds_to_settle(map(_stamp, unread.values())))
        found = {}
        total, done = sum(status.st_size for status in unread.values()), 0
        for path, status in unread.items():
            try:
                digest = manifest.digest_file(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise CommandError(
                    f"cannot read {sanitize(path)}: {error.strerror}",
                    "Make it readable, or leave it out, as by having git ignore it.",
                ) from None
            # Python would take the old bytecode here, while the hosts compile the new source.
            for_python = f"{status.st_size}:{int(status.st_mtime)}"
            if (old := self._cache.get(path)) and old[1] != digest and old[2] == for_python:
                for compiled in bytecode_of([path]):
                    with suppress(OSError):
                        Path(compiled).unlink()
            self._cache[path] = [_stamp(status), digest, for_python]
            found[path] = _original(digest, status)
            done += status.st_size
            progress(100 * done // max(total, 1))
        return found

    def _save(self) -> None:
        """Without the cache, the next sync is only slower."""
        files = {path: known for path, known in self._cache.items() if os.path.lexists(path)}
        with suppress(OSError):
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._file.parent) as folder:
                new = Path(folder, "new")
                new.write_text(json.dumps({"version": _CACHE_VERSION, "files": files}))
                new.replace(self._file)


def bytecode_of(paths: Iterable[str]) -> list[str]:
    """Return what Python has compiled here from those of the paths that are its source."""
    sources = {path for path in paths if path.endswith(".py")}
    found = []
    for folder in set(map(parent_of, sources)):
        with suppress(OSError):
            found += [
                str(file)
                for file in Path(folder, BYTECODE).iterdir()
                if file.suffix == ".pyc" and f"{folder}/{file.name.partition('.')[0]}.py" in sources
            ]
    return found


_FOLDER = Original(manifest.FOLDER_DIGEST, 0, 0, manifest.NO_STAMP)


def _original(digest: str, status: os.stat_result) -> Original:
    return Original(digest, stat.S_IMODE(status.st_mode), status.st_size, _stamp(status))


def _stamp(status: os.stat_result) -> str:
    seconds, nanoseconds = divmod(status.st_ctime_ns, 10**9)
    return f"{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{seconds}.{nanoseconds:09}"
