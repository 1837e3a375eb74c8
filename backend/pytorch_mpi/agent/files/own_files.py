"""Finds a program's own modules and settings files on this host, without running any of it.

Every host searches its own disk, so a module that only one of them has is found too.
"""

import functools
import importlib.machinery
import io
import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pytorch_mpi import interpreter
from pytorch_mpi.agent.files import manifest, references
from pytorch_mpi.cluster.records import OwnFile

_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
_SHELL = (".sh", ".bash")
_NAMEABLE = (".py", *_SHELL, *_SETTINGS)
# "eval.log" is a file's name, and no name within the module eval.
_DATA = re.compile(
    r".*\.(pth?|bin|ckpt|safetensors|onnx|pkl|np[yz]|h5|parquet|[ct]sv|jsonl|txt|md|log|out|err"
    r"|png|jpg|pdf|html|wav|mp4|zip|tar|gz)"
)
# Hydra and the loggers write YAML into these, within the current folder.
_OUTPUT_FOLDERS = ("outputs", "multirun", "wandb", "mlruns", "lightning_logs")
_MODULE_SUFFIXES = importlib.machinery.all_suffixes()
# A larger settings file is data. It is compared, but the names in it are not followed.
_MAX_SETTINGS_BYTES = 1 << 20

Kind = Literal["code", "compiled", "settings"]


def find(
    command: Sequence[str],
    script: str | None,
    folder: Path,
    search_path: Iterable[Path],
    on_read: Callable[[], None],
) -> dict[Path, OwnFile]:
    """Return the files that the command names, and all that those lead to."""
    search = _Search(folder, on_read)
    for root in (folder, *search_path):
        search.add_root(root)
    if script:
        search.add_script(_join(folder, script), is_certain=True)
    elif installed := shutil.which(command[0], path=interpreter.programs_folder()):
        search.follow_entry_point(Path(installed))
    search.follow_shell("\n".join(command[1:]), None, is_certain=True, arguments=command[1:])
    return search.finish()


def digest_of(file: Path, on_read: Callable[[], None]) -> str | None:
    """Return None if there is no such file, or if it cannot be read."""
    with suppress(OSError):
        return manifest.digest_file(file, on_read) if file.is_file() else None
    return None


def read(file: Path) -> tuple[str, str]:
    """Return its digest and its text."""
    data = file.read_bytes()
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read()
    return manifest.digest_text(data), text


class _Search:
    def __init__(self, folder: Path, on_read: Callable[[], None]) -> None:
        self._folder, self._on_read = folder, on_read
        self._found: dict[Path, OwnFile] = {}
        # By whether they are certain. Those that are come first, so that no file is read twice.
        self._waiting: dict[bool, list[tuple[Path, bool]]] = {True: [], False: []}
        self._roots: set[Path] = set()
        # Both by a name's first part, since most names lead to no root.
        self._roots_with: dict[str, list[Path]] = {}
        self._names: dict[str, set[tuple[str, bool]]] = {}
        self._packages: set[tuple[Path, bool]] = set()
        # Any word may name a module, but only in a program that imports by computed names.
        self._plain_words: set[str] = set()
        self._computes_names = False
        self._list = functools.cache(_list_by_stem)
        self._is_package = functools.cache(lambda at: os.path.isfile(at / "__init__.py"))  # noqa: PTH113

    def finish(self) -> dict[Path, OwnFile]:
        while True:
            while self._computes_names and self._plain_words:
                self._add_name(self._plain_words.pop(), is_certain=False)
            is_certain = bool(self._waiting[True])
            if not self._waiting[is_certain]:
                return self._found
            file, is_settings = self._waiting[is_certain].pop()
            if file not in self._found or is_certain > self._found[file].is_certain:
                self._read(file, is_settings, is_certain)

    def add_root(self, root: Path) -> None:
        if root not in self._roots and (root == self._folder or not _is_installed(root)):
            self._roots.add(root)
            for first in self._list(root):
                self._roots_with.setdefault(first, []).append(root)
                for name, is_certain in self._names.get(first, ()):
                    self._look_up(root, name, is_certain)

    def add_script(self, file: Path, is_certain: bool) -> None:
        self._waiting[is_certain].append((file, False))
        if file.suffix not in _SHELL:
            self.add_root(file.resolve().parent)

    def follow_entry_point(self, program: Path) -> None:
        """The script of an editable install belongs to the environment, and its module does not."""
        if _starts_with(program, b"#!"):
            self._follow_imports(read(program)[1], program, is_certain=True)

    def follow_shell(
        self, text: str, file: Path | None, is_certain: bool, arguments: Sequence[str] = ()
    ) -> None:
        """Without a file, `text` is the command. Either may hold Python, as after `python -c`."""
        words = [*(each.rpartition("=")[2] for each in arguments), *references.words(text)]
        places = [self._folder, *([file.parent] if file else [])]
        places += [_join(self._folder, each) for each in references.following("cd", words)]
        for place in places:
            for entry in references.python_path(text):
                self.add_root(_join(place, entry))
            for name in references.following("-m", words):
                self.add_root(place)
                self._add_name(f"{name}.__main__", is_certain)
        sourced = references.following("source", words) + references.following(".", words)
        for path in _files_among(words, places):
            # Such as conda's or a site's set-up, which each host may have in its own way.
            is_elsewhere = path.suffix in _SHELL and self._folder not in path.parents
            if (is_elsewhere and (file or str(path) in sourced)) or path.suffix in _SETTINGS:
                self._waiting[is_certain].append((path, True))
            else:
                self.add_script(path, is_certain)
        self._add_possible_names(words)
        self._follow_imports(text.replace('"', ";").replace("'", ";"), file, is_certain)

    def _read(self, file: Path, is_settings: bool, is_certain: bool) -> None:
        self._on_read()
        kind: Kind = "settings" if is_settings else "compiled" if _is_compiled(file) else "code"
        digest, text = None, ""
        with suppress(OSError):
            if kind == "code" or (is_settings and file.stat().st_size <= _MAX_SETTINGS_BYTES):
                digest, text = read(file)
            else:
                digest = digest_of(file, self._on_read)
        if digest is None:
            return
        self._found[file] = OwnFile(digest, kind, is_certain)
        if is_settings:
            self._follow_strings(references.words(text), file, "")
        elif file.suffix in _SHELL or re.match(r"#!.*\b(ba|da|k|z)?sh\b", text):
            self.follow_shell(text, file, is_certain)
        else:
            self._follow_python(text, file, is_certain)

    def _follow_python(self, source: str, file: Path, is_certain: bool) -> None:
        for added in references.added_folders(source):
            for place in (self._folder, *file.parents[:2]):
                self.add_root(_join(place, added))
        self._follow_imports(source, file, is_certain)
        for name in references.import_calls(source):
            self._computes_names = True
            self._add_name(name, is_certain)
        self._follow_strings(references.strings(source), file, source)
        for name in references.settings_folders(source):
            self._add_settings_folder(_join(file.parent, name))

    def _add_settings_folder(self, top: Path) -> None:
        """It may be the whole project, with its data, its environment and its jobs' output."""
        for place, inner, names in os.walk(top):
            self._on_read()
            skipped = _OUTPUT_FOLDERS if Path(place) == self._folder else ()
            inner[:] = [name for name in inner if name[0] != "." and name not in skipped]
            self._waiting[False] += [(Path(place, n), True) for n in names if n.endswith(".yaml")]

    def _follow_imports(self, source: str, file: Path | None, is_certain: bool) -> None:
        for level, name in references.imports(source):
            if not level:
                self._add_name(name, is_certain)
            elif file and level <= len(file.parents):
                self._look_up(file.parents[level - 1], name, is_certain)

    def _follow_strings(self, strings: Iterable[str], file: Path, source: str) -> None:
        # An absolute path is more often the system's than the program's.
        relative = [each for each in strings if not each.startswith("/")]
        for path in _files_among(relative, [self._folder, file.parent]):
            if not references.only_writes(source, path.name):
                self._waiting[False].append((path, path.suffix in _SETTINGS))
        self._add_possible_names(relative)

    def _add_possible_names(self, words: Iterable[str]) -> None:
        for word in words:
            if "." not in word:
                self._plain_words.add(word)
            elif not (word.endswith(_NAMEABLE) or _DATA.fullmatch(word)):
                self._add_name(word, is_certain=False)

    def _add_name(self, name: str, is_certain: bool) -> None:
        first = name.partition(".")[0]
        known = self._names.setdefault(first, set())
        if (name, is_certain) not in known:
            known.add((name, is_certain))
            for root in self._roots_with.get(first, ()):
                self._look_up(root, name, is_certain)

    def _look_up(self, place: Path, name: str, is_certain: bool) -> None:
        """Take a module and a package of one name both, since either may hide the other."""
        for depth, part in enumerate(name.split(".")):
            if depth and not part:  # The rest of the name is computed.
                self._add_package(place, is_certain)
            files, inner = self._list(place).get(part, ((), None))
            self._waiting[is_certain] += [(f, False) for f in files if f.suffix not in _SETTINGS]
            if inner is None:
                return
            place = inner
            if self._is_package(place):
                self._add_package(place, is_certain)

    def _add_package(self, place: Path, is_certain: bool) -> None:
        """All of it counts, since packages import their parts lazily, or by listing them."""
        if (place, is_certain) in self._packages:
            return
        self._packages.add((place, is_certain))
        for files, inner in self._list(place).values():
            for file in files:
                is_settings = file.suffix in _SETTINGS
                self._waiting[is_certain and not is_settings].append((file, is_settings))
            if inner and self._is_package(inner) and not _leads_back(inner):
                self._add_package(inner, is_certain)


def _list_by_stem(place: Path) -> dict[str, tuple[Sequence[Path], Path | None]]:
    """Return the modules and settings files of each name, and the folder."""
    found: dict[str, tuple[Sequence[Path], Path | None]] = {}
    with suppress(OSError, ValueError), os.scandir(place) as entries:
        for entry in entries:
            stem, dot, rest = entry.name.partition(".")
            files, inner = found.get(stem, ((), None))
            with suppress(OSError):
                if not dot and entry.is_dir():
                    found[stem] = files, place / stem
                elif dot + rest in (*_MODULE_SUFFIXES, *_SETTINGS) and stem and entry.is_file():
                    found[stem] = [*files, place / entry.name], inner
    return found


def _files_among(words: Iterable[str], places: Sequence[Path]) -> list[Path]:
    names = {word for word in words if word.endswith(_NAMEABLE)}
    paths = {_join(place, name) for place in places for name in names}
    return sorted(filter(os.path.isfile, paths))


def _is_installed(folder: Path) -> bool:
    """The comparison of packages is for these."""
    standard = Path(sysconfig.get_path("stdlib")).parent
    is_for_packages = folder.name.endswith("-packages")
    return (
        is_for_packages
        or folder.is_relative_to(standard)
        or folder == interpreter.programs_folder()
    )


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and folder.resolve() in [each.resolve() for each in folder.parents]


def _join(place: Path, name: str) -> Path:
    """Only a path through a link keeps its "..", which may lead anywhere."""
    path = place / name
    short = Path(os.path.normpath(path))
    with suppress(ValueError):
        return short if short == path or os.path.realpath(short) == os.path.realpath(path) else path
    return path


def _is_compiled(file: Path) -> bool:
    if file.suffix in (".so", ".pyc"):
        return True
    return file.suffix != ".py" and _starts_with(file, b"\x7fELF")


def _starts_with(file: Path, start: bytes) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(len(start)) == start
    return False
