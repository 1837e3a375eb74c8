"""Decides which files are sent.

Paths are strings throughout this package, since pathlib would take seconds for an environment.
"""

import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytorch_mpi.errors import InputError
from pytorch_mpi.sync import git

BYTECODE = "__pycache__"
# Sync's own files within a folder start with this.
OWN_PREFIX = ".pytorch-mpi-"
# Of the empty files by which machines find out that they share a folder.
MARK_PREFIX = f"{OWN_PREFIX}mark-"
# Where packages put their files. A conda installation also holds others' `envs`, for example.
_OF_PACKAGES = ("bin", "conda-meta", "etc", "include", "lib", "lib64", "libexec", "sbin", "share")


@dataclass(frozen=True)
class Tree:
    root: Path
    # Relative to the root. The folders that lead to them are implied.
    files: list[str]
    is_environment: bool = False
    # A folder within the root that is another tree's business.
    other_tree: str | None = None

    def covers(self, path: str) -> bool:
        """Whether a sync of this tree may touch that path on a host."""
        root = str(self.root)
        if not is_within(path, root) or (self.other_tree and is_within(path, self.other_tree)):
            return False
        inner = path[len(root) :] + "/"
        if f"/{OWN_PREFIX}" in inner or f"/{BYTECODE}/" in inner:
            return False
        # Keys stay where they are.
        return self.is_environment or not ("/.ssh/" in inner or "/.git/" in inner)

    def is_of_packages(self, path: str) -> bool:
        """Whether only the launcher's packages may have a file there."""
        if not self.is_environment or path == str(self.root):
            return False
        top = path[len(str(self.root)) + 1 :].partition("/")[0]
        folder = str(Path.cwd())
        is_the_users = is_within(folder, f"{self.root}/{top}") and is_within(path, folder)
        return top in _OF_PACKAGES and not is_the_users

    def has(self, path: str) -> bool:
        """Whether the launcher's disk has it, ignored or not, and not only by way of a link."""
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            pass  # What cannot be looked at has not been deleted.
        return not any(map(os.path.islink, parents_within(path, str(self.root))))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def parents_within(path: str, root: str) -> Iterator[str]:
    """From the nearest on, without the root."""
    while len(path := parent_of(path)) > len(root):
        yield path


def of_environment() -> Tree:
    prefix = Path(sys.prefix)
    if not (prefix / "conda-meta").is_dir():
        raise InputError(
            f"{prefix} is no conda environment, so a copy of it would not work by itself",
            "Install the same packages on each host, or make one with `mpiforge install`.",
        )
    return Tree(prefix, list(_walk(str(prefix), "")), is_environment=True)


def _walk(folder: str, relative: str) -> Iterator[str]:
    with os.scandir(folder) as found:
        entries = [e for e in found if e.name != BYTECODE and not e.name.startswith(OWN_PREFIX)]
    for entry in entries:
        yield relative + entry.name
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, f"{relative}{entry.name}/")


def of_folder(folder: Path) -> Tree:
    if Path(os.environ.get("HOME", "/")).resolve().is_relative_to(folder):
        raise InputError(
            f"{folder} holds your whole home folder, which is not for copying",
            "Put the program in a folder of its own, and run this from there.",
        )
    prefix = Path(sys.prefix).resolve()
    tree = Tree(folder, [], other_tree=str(prefix) if folder in prefix.parents else None)
    has_folder = functools.cache(lambda path: tree.has(f"{path}/."))
    for name in git.list_files(folder):
        path = f"{folder}/{name}"
        is_file = os.path.isfile(path) or os.path.islink(path)  # noqa: PTH113, PTH114
        # git may still track a file whose folder has become a link.
        if is_file and tree.covers(path) and has_folder(parent_of(path)):
            tree.files.append(name)
    return tree
