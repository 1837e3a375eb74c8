"""Hashing, copying, locking and writing files so that a crash leaves nothing half done."""

import fcntl
import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from mpiforge import progress

# What editors and tools leave in a source tree. It is neither hashed nor built.
_LITTER = (".git", ".pixi", ".*_cache", "__pycache__", "*.egg-info", "*~", ".*.sw?", ".DS_Store")


def is_plain(path: Path) -> bool:
    """Whether configure scripts and makefiles can take this path."""
    return bool(re.fullmatch(r"[A-Za-z0-9_./+-]+", str(path)))


def sha256(path: Path) -> str:
    return file_digest(path, "sha256")


def file_digest(path: Path, algorithm: str) -> str:
    # hashlib has this from Python 3.11, and JetPack 6 has 3.10.
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _entries(folder: Path, root: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if any(fnmatchcase(entry.name, pattern) for pattern in _LITTER):
            continue
        if _stays_a_link(entry, root) or entry.is_file():
            yield entry
        elif entry.is_dir() and not (entry / "CMakeCache.txt").exists():
            yield from _entries(entry, root)


def _stays_a_link(entry: Path, root: Path) -> bool:
    """A link that leaves the tree stands for the content that it points to."""
    if not entry.is_symlink():
        return False
    inside = not entry.readlink().is_absolute() and entry.resolve().is_relative_to(root.resolve())
    return inside or not entry.exists()


def tree_digest(root: Path, executable: int = stat.S_IXUSR) -> str:
    """Hash a file or folder. As in git, only the owner's `executable` bit counts of a mode."""
    if root.is_file():
        return sha256(root)
    digest = hashlib.sha256()
    for entry in _entries(root, root):
        if _stays_a_link(entry, root):
            content = f"-> {entry.readlink()}"
        else:
            content = sha256(entry) + (" executable" if entry.stat().st_mode & executable else "")
        digest.update(os.fsencode(f"{entry.relative_to(root)}\0{content}\0"))
    return digest.hexdigest()


def copy_tree(root: Path, destination: Path) -> None:
    """Copy what `tree_digest` covers, keeping times, which make compares."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if root.is_file():
        shutil.copy2(root, destination)
        destination.chmod(destination.stat().st_mode | stat.S_IWUSR)
        return
    destination.mkdir(exist_ok=True)
    for entry in _entries(root, root):
        copy = destination / entry.relative_to(root)
        if _stays_a_link(entry, root):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.symlink_to(entry.readlink())
        else:
            copy_tree(entry, copy)


def remove_tree(root: Path) -> None:
    """Delete a file or folder if it exists, even where a build made parts of it read-only."""
    if not root.is_dir():
        root.unlink(missing_ok=True)
    shutil.rmtree(root, ignore_errors=True)
    if root.exists():
        for folder, children, _ in os.walk(root):
            for child in (Path(folder, name) for name in children):
                if not child.is_symlink():
                    child.chmod(0o700)
        shutil.rmtree(root)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then replaces `path` whole. One writer at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    except OSError as error:
        error.filename = path
        raise
    finally:
        partial.unlink(missing_ok=True)


def read_system_file(path: Path) -> str:
    """One that this machine lacks, or hides, reads as empty."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def locked(path: Path, waiting: str = "") -> Iterator[int]:
    """Hold a lock that the kernel frees when its holder dies, and yield its descriptor."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting:
                progress.note(waiting)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()
