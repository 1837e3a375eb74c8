"""Finds a program's own modules and settings files, without running any of it."""

import ast
import itertools
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

MAX_FILES = 2000
_MAX_BYTES = 4 << 20
_SETTINGS = (".yaml", ".yml", ".json", ".toml")
# Of a line for the shell.
_WORD = re.compile(r"[\w./-]+")
_MODULE_NAME = re.compile(r"[^\W\d]\w{0,99}(\.[^\W\d]\w{0,99}){0,9}")


def find(command: Sequence[str], script: str | None) -> list[Path]:
    """Return the files that the command's words name, and all that those import, bar `script`."""
    own = Path(script or ".").absolute()
    words = [*command[1:], *_WORD.findall(" ".join(command[1:]))]
    for file in _named_in([str(own), *words], (".sh", ".bash")):
        with suppress(OSError):
            words += _WORD.findall(os.fsdecode(file.read_bytes()))
    named = _named_in(words, (".py", ".sh", ".bash", *_SETTINGS))
    scripts = [each for each in named if each.suffix == ".py"] + [own] * _is_small_file(own)
    modules = [name for flag, name in itertools.pairwise(words) if flag == "-m"]
    roots = [each.resolve().parent for each in scripts] + [Path.cwd(), *_own_search_path()]
    roots = list(dict.fromkeys(roots))
    started = [file for name in modules for file in _files_of(f"{name}.__main__", roots)]

    found = dict.fromkeys(named)
    waiting, read = scripts + started, set()
    while waiting and len(found) < MAX_FILES:
        if (file := waiting.pop()) not in read:
            read.add(file)
            found[file] = None
            waiting += _imported_by(file, roots)
    return [file for file in found if file != own]


def is_settings(file: Path) -> bool:
    return file.suffix in _SETTINGS


def _named_in(words: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    paths = (Path(word.rpartition("=")[2]).absolute() for word in dict.fromkeys(words))
    return [path for path in paths if path.suffix in suffixes and _is_small_file(path)]


def _own_search_path() -> Iterator[Path]:
    """PYTHONPATH and editable installs. The comparison of builds is for the environment."""
    standard = Path(sysconfig.get_path("stdlib")).parent
    for folder in (Path(entry).absolute() for entry in filter(None, sys.path)):
        is_installed = folder.name.endswith("-packages") or folder.is_relative_to(sys.prefix)
        if not (is_installed or folder.is_relative_to(standard)):
            yield folder


def _imported_by(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    # Python itself will report a file that it cannot read.
    with suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
        yield from [each for node in nodes for each in _named_by(node, file, roots)]


def _named_by(node: ast.AST, file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    match node:
        case ast.Import(names=names):
            for alias in names:
                yield from _files_of(alias.name, roots)
        case ast.ImportFrom(module=module, names=names, level=level):
            places = file.parents[level - 1 : level] if level else roots
            for alias in names:
                yield from _files_of(".".join(filter(None, [module, alias.name])), places)
        # As importlib.import_module and registries of models take them.
        case ast.Call(args=[ast.Constant(value=str(text)), *_]) if _MODULE_NAME.fullmatch(text):
            yield from _files_of(text, roots)


def _files_of(name: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the packages on the way too. The last part may be a name within a module."""
    for place in roots:
        for part in name.split("."):
            place /= part
            yield from filter(_is_small_file, (place / "__init__.py", Path(f"{place}.py")))
            if not os.path.isdir(place):  # noqa: PTH112
                break


def _is_small_file(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.is_file() and path.stat().st_size <= _MAX_BYTES
    return False
