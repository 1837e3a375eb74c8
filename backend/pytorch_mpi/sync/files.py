"""Decides which files are sent.

Paths are strings throughout this package, since pathlib would take seconds for an environment.
"""

import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytorch_mpi.agent.files import manifest
from pytorch_mpi.agent.files.manifest import BYTECODE, OWN_PREFIX
from pytorch_mpi.errors import CommandError, InputError
from pytorch_mpi.findings import sanitize
from pytorch_mpi.sync import git

# Where packages put their files. A conda installation also holds others' `envs`, for example.
_OF_PACKAGES = ("bin", "conda-meta", "etc", "include", "lib", "lib64", "libexec", "sbin", "share")


@dataclass(frozen=True)
class Tree:
    root: Path
    # Relative to the root. The folders that lead to them are implied.
    files: list[str]
    is_environment: bool = False
    # Whether the user has named it, so that git has no say.
    is_named: bool = False
    # Folders that are another tree's business, or that a job shares.
    left_out: Sequence[str] = ()
    # If it is not about the whole root, the names in the root that it is about.
    only: frozenset[str] | None = None

    def covers(self, path: str) -> bool:
        """Whether a sync of this tree may touch that path on a host."""
        root = str(self.root)
        if not is_within(path, root) or any(is_within(path, each) for each in self.left_out):
            return False
        inner = path[len(root) :]
        if self.only is not None and inner[1:].partition("/")[0] not in self.only:
            return False
        if self.is_environment:
            return f"/{OWN_PREFIX}" not in inner and f"/{BYTECODE}/" not in f"{inner}/"
        return manifest.is_copied(inner)

    def is_of_packages(self, path: str) -> bool:
        """Whether only the launcher's packages may have a file there."""
        if not self.is_environment or path == str(self.root):
            return False
        top = path[len(str(self.root)) + 1 :].partition("/")[0]
        folder = str(Path.cwd())
        is_the_users = is_within(folder, f"{self.root}/{top}") and is_within(path, folder)
        return top in _OF_PACKAGES and not is_the_users

    def has(self, path: str) -> bool:
        """Whether the launcher has it, ignored or not, and not by way of a link that is sent."""
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            pass  # What cannot be looked at has not been deleted.
        links = filter(os.path.islink, parents_within(path, str(self.root)))
        return not any(link[len(str(self.root)) + 1 :] in self._names for link in links)

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.files)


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


def of_folder(folder: Path, shared: Sequence[str] = ()) -> Tree:
    _refuse_home(folder, "Put the program in a folder of its own, and run this from there.")
    prefix = Path(sys.prefix).resolve()
    tree = Tree(
        folder, [], left_out=[*shared, *([str(prefix)] if folder in prefix.parents else ())]
    )

    @functools.cache
    def is_plain_folder(path: str) -> bool:
        return not any(map(os.path.islink, parents_within(f"{path}/.", str(folder))))

    for name in git.list_files(folder):
        path = f"{folder}/{name}"
        is_file = os.path.isfile(path) or os.path.islink(path)  # noqa: PTH113, PTH114
        # git may still track a file whose folder has become a link.
        if is_file and tree.covers(path) and is_plain_folder(parent_of(path)):
            tree.files.append(name)
    return tree


def checked_paths(given: Iterable[Path], shared: Sequence[str]) -> list[str]:
    """Return the outermost of them, as absolute paths."""
    paths = {os.path.normpath(each.absolute()) for each in given}
    for path in paths:
        refuse_shared(path, shared)
        _refuse_home(
            Path(os.path.realpath(path)), "Name the files or folders in it that the job needs."
        )
        if not manifest.is_copied(path):
            raise InputError(
                f"{sanitize(path)} is not for copying",
                f"Keys, .git and {BYTECODE} stay where they are. Name other paths.",
            )
        if not parent_of(path) and not Path(path).is_dir():
            raise InputError(f"{sanitize(path)} is no folder here", "Name a path within a folder.")
    return sorted(path for path in paths if paths.isdisjoint(parents_within(path, "")))


def of_paths(given: Iterable[Path], shared: Sequence[str]) -> list[Tree]:
    """A folder is a tree, and so are the files of one folder."""
    paths = checked_paths(given, shared)
    for path in paths:
        if not Path(path).exists():
            raise InputError(
                f"this machine has no {sanitize(path)}",
                "Check the name. `pytorch-mpi collect` brings what only the hosts have.",
            )
    links = {path: link for path in paths if (link := _link_to_send(path))}
    targets = checked_paths((Path(os.path.realpath(p) if p in links else p) for p in paths), shared)
    folders = [path for path in targets if Path(path).is_dir()]
    loose: dict[str, list[str]] = {}
    for path in sorted({*targets, *links.values()}.difference(folders)):
        if not any(is_within(path, folder) for folder in folders):
            loose.setdefault(parent_of(path), []).append(Path(path).name)
    trees = [Tree(Path(top), names, only=frozenset(names)) for top, names in loose.items()]
    trees += [Tree(Path(folder), list(_walk(folder, ""))) for folder in folders]
    trees = [replace(tree, is_named=True, left_out=shared) for tree in trees]
    return [replace(t, files=[n for n in t.files if t.covers(f"{t.root}/{n}")]) for t in trees]


def _link_to_send(path: str) -> str | None:
    """Return the link on the way to it that the hosts get too, along with what that leads to.

    Past any other link to a folder, the files go where the host has or makes that folder.
    """
    folder = str(Path.cwd())
    inside = [path, *parents_within(path, folder)] if is_within(path, folder) else []
    link = next(filter(os.path.islink, reversed(inside)), None)
    # A sync of the current folder would put this one in a folder's place.
    if link and not git.ignored(Path(folder), [link[len(folder) + 1 :]]):
        return link
    return path if Path(path).is_symlink() and Path(path).is_file() else None


def find_leading_out(trees: Sequence[Tree]) -> list[str]:
    """Return the links in named trees whose targets are not sent along."""
    paths = (f"{tree.root}/{name}" for tree in trees if tree.is_named for name in tree.files)
    return [
        link
        for link in filter(os.path.islink, paths)
        if not any(_leads_into(link, tree) for tree in trees)
    ]


def _leads_into(link: str, tree: Tree) -> bool:
    target = os.path.normpath(Path(parent_of(link), Path(link).readlink()))
    return tree.covers(target) or is_within(str(tree.root), target)


def refuse_shared(path: str, shared: Sequence[str]) -> None:
    for folder in shared:
        if is_within(path, folder):
            raise CommandError(
                f"a running job shares {sanitize(folder)}, which hides the hosts' own files there",
                "Wait for that job, or stop it. `pytorch-mpi jobs` lists it.",
            )


def _refuse_home(folder: Path, remedy: str) -> None:
    if Path(os.environ.get("HOME", "/")).resolve().is_relative_to(folder):
        raise InputError(f"{folder} holds your whole home folder, which is not for copying", remedy)
