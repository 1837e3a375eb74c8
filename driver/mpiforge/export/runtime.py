"""Turns installed conda packages into a folder that works wherever pip puts it.

A wheel has no links and no installer that rewrites paths, so each library is kept once under its
soname, and finds the others relative to itself. auditwheel copies only what an extension links,
and would miss mpirun, its help files, and the plug-ins that Open MPI and UCX load by folder.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mpiforge.audit.elf import Binary, read_binary
from mpiforge.base import files, process
from mpiforge.base.process import Command
from mpiforge.config.exports import WheelRules
from mpiforge.config.libraries import is_among
from mpiforge.errors import MpiforgeError

LOCATOR = "libmpiforge-locate.so"


@dataclass
class Runtime:
    # Where the packages are installed, and where their chosen files go.
    prefix: Path
    folder: Path
    rules: WheelRules
    # Globs for the libraries that the machine provides.
    provided: Collection[str]
    patchelf: Callable[[Command], None]
    _binaries: dict[Path, Binary] = field(default_factory=dict)
    _renamed: dict[str, str] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    @cached_property
    def _packages(self) -> Mapping[str, Any]:
        notes = (json.loads(path.read_bytes()) for path in self.prefix.glob("conda-meta/*.json"))
        return {note["name"]: note for note in notes}

    def assemble(
        self, ours: Collection[str], extensions: Iterable[tuple[Path, Binary]] = ()
    ) -> None:
        """Copy the chosen files of our packages, and the libraries that they and `links` bring."""
        for package in ours:
            self._used.add(package)
            for name in self._packages[package]["files"]:
                if is_among(name, self.rules.files) and (self.prefix / name).is_file():
                    self._copy_own(name)
        for copy, original in self.rules.copies.items():
            if (self.prefix / original).is_file():
                self._copy(original, copy)
        own = list(self._binaries)
        self._add_needed(own)
        for path, binary in extensions:
            self._link(path, binary)
        for path, binary in self._binaries.items():
            self._patch(path, binary, locates=path in own and path.parent == self.folder / "lib")

    def licences(self) -> dict[str, Path]:
        """Return the folder of licences of each package that a file was taken from."""
        unpacked = {name: self._packages[name]["extracted_package_dir"] for name in self._used}
        folders = {name: Path(folder, "info/licenses") for name, folder in unpacked.items()}
        return {name: folder for name, folder in folders.items() if folder.is_dir()}

    def lacking_in_system(self) -> list[str]:
        """Name the interface versions that this machine's `from_system` libraries lack."""
        users = [
            path
            for path, binary in self._binaries.items()
            if any(is_among(name, self.rules.from_system) for name in binary.needed)
        ]
        if not users:
            return []
        said = process.capture(["ldd", *users], env={"LC_ALL": "C"})
        old = re.findall(r"([^/\s]+): version `(\S+)' not found", said.stdout + said.stderr)
        return sorted({version for name, version in old if is_among(name, self.rules.from_system)})

    def _search_path(self, binary: Path) -> str:
        return f"$ORIGIN/{os.path.relpath(self.folder / 'lib', binary.parent)}"

    def _copy_own(self, name: str) -> None:
        binary = read_binary(self.prefix / name)
        if not binary or binary.soname in (None, Path(name).name):
            copy = self._copy(name, name)
            if binary:
                self._binaries[copy] = binary

    def _copy(self, original: str, name: str) -> Path:
        copy = self.folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.prefix / original, copy)
        copy.chmod(0o755 if os.access(self.prefix / original, os.X_OK) else 0o644)
        return copy

    def _add_needed(self, users: Iterable[Path]) -> None:
        for user in users:
            for soname in self._binaries[user].needed:
                is_there = soname in self._renamed or any(p.name == soname for p in self._binaries)
                if not is_there and not is_among(soname, self.provided):
                    self._add_needed([self._copy_foreign(soname, user)])

    def _link(self, extension: Path, binary: Binary) -> None:
        """What else an extension needs comes from the user's PyTorch and system."""
        packages = (self._packages[name] for name in self.rules.links)
        linked = {name for package in packages for name in package["files"]}
        for soname in binary.needed:
            if f"lib/{soname}" in linked:
                if soname not in self._renamed:
                    self._add_needed([self._copy_foreign(soname, extension)])
                self.patchelf(["--replace-needed", soname, self._renamed[soname], extension])
        self.patchelf(["--force-rpath", "--set-rpath", self._search_path(extension), extension])

    def _copy_foreign(self, soname: str, user: Path) -> Path:
        """Give it a name of its own, so that it and the machine's copy never replace each other."""
        name = f"lib/{soname}"
        owner = next((n for n, note in self._packages.items() if name in note["files"]), None)
        if not owner or not (binary := read_binary(self.prefix / name)):
            raise MpiforgeError(
                f"{user.name} needs {soname}, which no installed package holds",
                "If every machine has it, add it to `from_system` under `wheel`.",
            )
        self._used.add(owner)
        unique = soname.replace(".so", f"-{files.sha256(self.prefix / name)[:8]}.so", 1)
        self._renamed[soname] = unique
        copy = self._copy(name, f"lib/{unique}")
        self._binaries[copy] = binary
        return copy

    def _patch(self, path: Path, binary: Binary, *, locates: bool) -> None:
        # One change a call, since patchelf can corrupt a file when it makes several.
        if binary.soname in self._renamed:
            self.patchelf(["--set-soname", path.name, path])
        for soname in self._renamed.keys() & binary.needed:
            self.patchelf(["--replace-needed", soname, self._renamed[soname], path])
        if locates:
            self.patchelf(["--add-needed", LOCATOR, path])
        # An RPATH comes before LD_LIBRARY_PATH, which in a vendor's image leads to its own copy.
        folders = dict.fromkeys(("$ORIGIN", self._search_path(path)))
        self.patchelf(["--force-rpath", "--set-rpath", ":".join(folders), path])
