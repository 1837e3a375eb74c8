"""Asks git which files of a folder are not ignored."""

import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import sanitize

_UNTRACKED = ("ls-files", "-z", "--others", "--exclude-standard")


def list_files(folder: Path) -> list[str]:
    """Return relative names. Those that git tracks may be gone from the disk."""
    is_top = os.path.lexists(folder / ".git")
    names = []
    # It is asked from above, since `src/*` would match "." in src. Status 1 says that the folder
    # is in a repository, which does not ignore it.
    if is_top or _check_ignore(folder.parent, [f"./{folder.name}"]).returncode == 1:
        names = _names(folder, _git(folder, *_UNTRACKED, "--cached"))
    return _with_inner_files(folder, names or _list_by_rules(folder) + _list_tracked(folder))


def _list_by_rules(folder: Path) -> list[str]:
    """For a folder that git does not enter."""
    with tempfile.TemporaryDirectory() as empty:
        _git(folder, "init", "--quiet", "--bare", empty)
        names = _names(folder, _git(folder, f"--git-dir={empty}", "--work-tree=.", *_UNTRACKED))
    left_out = ignored(folder, names)
    return [name for name in names if name not in left_out]


def _list_tracked(folder: Path) -> list[str]:
    tracked = _git(folder, "ls-files", "-z")
    return [] if tracked.returncode else _names(folder, tracked)


def _with_inner_files(folder: Path, names: list[str]) -> list[str]:
    """git lists a submodule as one name, and another repository as one that ends in a slash."""
    found = []
    for name in names:
        place = folder / name
        if not place.is_dir() or place.is_symlink():
            found.append(name)
            continue
        if os.path.lexists(place / ".git"):
            inner = list_files(place)
        else:
            inner = _with_inner_files(place, _list_by_rules(place))
        prefix, left_out = f"{name.rstrip('/')}/", set()
        if name.endswith("/"):
            untracked = set(inner).difference(_list_tracked(place))
            left_out = ignored(folder, [prefix + each for each in untracked])
        found += [prefix + each for each in inner if prefix + each not in left_out]
    return list(dict.fromkeys(found))


def ignored(folder: Path, names: Collection[str]) -> set[str]:
    """Return those of the relative names that are ignored. A folder's name ends in a slash.

    A repository may ignore the whole folder, and its other rules still say what is secret there.
    git would not look at those, so it is asked in a copy of the rules that lets the folder in.
    """
    if not names:
        return set()
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    inside = folder.relative_to(top)
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary)
        _git(copy, "init", "--quiet")
        _copy_repository_rules(top, copy)
        for place in {parent for name in names for parent in (inside / name).parents}:
            _copy(top / place / ".gitignore", copy / place / ".gitignore")
        _let_in(copy, inside)
        # git tells a folder by the disk. A name with a slash would match a blank line from Windows.
        for name in (name for name in names if name.endswith("/")):
            (copy / inside / name).mkdir(parents=True, exist_ok=True)
        asked = {f"./{inside}/{name.rstrip('/')}": name for name in names}
        answer = _check_ignore(copy, asked)
        return {asked[name] for name in _names(folder, answer, also_fine=1)}


def _copy_repository_rules(top: Path, copy: Path) -> None:
    def ask(*question: str) -> Path | None:
        answer = _git(top, "--git-dir=.git", *question).stdout.removesuffix(b"\n")
        return top / os.fsdecode(answer) if answer else None

    if exclude := ask("rev-parse", "--git-path", "info/exclude"):
        _copy(exclude, copy / ".git/info/exclude")
    if configured := ask("config", "--path", "core.excludesFile"):
        _copy(configured, copy / ".git/configured")
        _git(copy, "config", "core.excludesFile", ".git/configured")


def _copy(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        rules = source.read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(rules)


def _let_in(copy: Path, inside: Path) -> None:
    (copy / inside).mkdir(parents=True, exist_ok=True)
    for place, name in zip(reversed(inside.parents), inside.parts, strict=True):
        pattern = re.sub(r"[\\*?\[]", r"\\\g<0>", name).replace("\n", "?")
        with (copy / place / ".gitignore").open("ab") as rules:
            rules.write(os.fsencode(f"\n!/{pattern}/\n"))
    # A rule that matches a random name matches everything, as `*` and `runs/**` do. git gives
    # its file and line.
    probe = f"./{inside}/{secrets.token_hex(8)}"
    while _check_ignore(copy, [probe]).returncode == 0:
        source, line, *_ = _check_ignore(copy, [probe], "--verbose").stdout.split(b"\0")
        file = copy / os.fsdecode(source)
        if not file.is_relative_to(copy) or file == copy / inside / ".gitignore":
            return
        lines = file.read_bytes().split(b"\n")
        del lines[int(line) - 1]
        file.write_bytes(b"\n".join(lines))


def _check_ignore(
    folder: Path, names: Collection[str], *options: str
) -> subprocess.CompletedProcess[bytes]:
    data = b"".join(os.fsencode(name) + b"\0" for name in names)
    return _git(folder, "check-ignore", "--no-index", "-z", "--stdin", *options, data=data)


def _names(folder: Path, done: subprocess.CompletedProcess[bytes], also_fine: int = 0) -> list[str]:
    if done.returncode not in (0, also_fine):
        raise CommandError(
            f"git cannot list {folder}: {sanitize(os.fsdecode(done.stderr))}",
            "Make `git ls-files` work there.",
        )
    return os.fsdecode(done.stdout).split("\0")[:-1]


def _git(folder: Path, *arguments: str, data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    # Within a hook, these would point `git init` and `git config` at the user's repository.
    of_a_hook = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
    env = {name: value for name, value in os.environ.items() if name not in of_a_hook}
    return subprocess.run(["git", *arguments], cwd=folder, env=env, input=data, capture_output=True)
