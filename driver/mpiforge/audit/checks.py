"""The checks on one package's compiled files."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mpiforge.audit.elf import Binary, read_binary
from mpiforge.audit.unpack import Unpacked
from mpiforge.config import Target
from mpiforge.config.libraries import Libraries, is_among
from mpiforge.config.matching import version_key

# Each family of symbol versions, and the variant key that holds the target's newest.
_VERSION_KEYS = {"GLIBC": "glibc", "GLIBCXX": "glibcxx", "CXXABI": "cxxabi"}
# The one version without a number in its name.
_NUMBERED = {"GLIBC_ABI_DT_RELR": "GLIBC_2.36"}


class Problem(NamedTuple):
    check: str
    problem: str
    remedy: str


@dataclass
class Checks:
    package: Unpacked
    target: Target
    libraries: Libraries
    # Installs the package's requirements, and returns their libraries by file name.
    install_requirements: Callable[[], Mapping[str, Path]]

    def run(self) -> Iterator[tuple[str, Problem]]:
        for name, path in self.package.files.items():
            try:
                binary = None if path.is_symlink() else read_binary(path)
            except ValueError as error:
                yield name, Problem("damaged", str(error), "Download or build the package again.")
                continue
            # A bare GPU object is loaded by name, by a program that chooses among several.
            if binary and binary.machine != "cuda":
                yield from ((name, problem) for problem in self._check(name, binary))

    def _check(self, name: str, binary: Binary) -> Iterator[Problem]:
        if binary.machine != self.target.machine:
            yield Problem(
                "architecture",
                f"it is for {binary.machine}, and the target is {self.target.machine}",
                "Build it with the target's compiler, or choose another target.",
            )
            return
        if is_among(binary.soname or PurePosixPath(name).name, self.libraries.driver):
            yield Problem(
                "driver-stub",
                "it would hide the GPU driver's library of the same name",
                "Link against stubs, and leave them out of the package.",
            )
        yield from self._symbol_versions(binary)
        yield from self._needed_libraries(binary)
        yield from self._search_path(binary)
        yield from self._gpu_code(binary)

    @cached_property
    def _own(self) -> dict[str, Path]:
        return {path.name: path for path in self.package.files.values()}

    @cached_property
    def _required(self) -> Mapping[str, Path]:
        return self.install_requirements() if self.package.conda_requirements else {}

    @cached_property
    def _own_cxx_versions(self) -> frozenset[str]:
        path = self._own.get("libstdc++.so.6") or self._required.get("libstdc++.so.6")
        library = read_binary(path) if path and path.is_file() else None
        return library.versions_defined if library else frozenset()

    def _symbol_versions(self, binary: Binary) -> Iterator[Problem]:
        names = [_NUMBERED.get(name, name) for name in binary.versions_needed]
        for family, key in _VERSION_KEYS.items():
            needed = [name for name in names if re.fullmatch(rf"{family}_[\d.]+", name)]
            newest, limit = max(needed, key=version_key, default=""), self.target.variant.get(key)
            if not limit or version_key(newest) <= version_key(limit):
                continue
            if family == "GLIBC":
                check, remedy = "glibc", "Build it against an older sysroot."
            elif newest not in self._own_cxx_versions:
                check, remedy = (
                    "libstdc++",
                    "Depend on conda's libstdcxx, or use an older compiler.",
                )
            else:
                continue
            yield Problem(check, f"it needs {newest}, and the target has {limit}", remedy)

    @cached_property
    def _provided(self) -> list[str]:
        known = self.libraries
        globs = [*known.system, *known.driver, *self.package.optional_libraries]
        if self.target.variant.get("toolkit") == "system":
            globs += known.toolkit
        for pattern, brought in known.wheels.items():
            if any(is_among(name, [pattern]) for name in self.package.wheel_requirements):
                globs += brought
        return globs

    def _needed_libraries(self, binary: Binary) -> Iterator[Problem]:
        for name in binary.needed:
            if not (name in self._own or is_among(name, self._provided) or name in self._required):
                yield Problem(
                    "missing-library",
                    f"it needs {name}, which nothing that the package declares provides",
                    "Add the package that holds it to the run requirements.",
                )

    def _search_path(self, binary: Binary) -> Iterator[Problem]:
        relocatable = ("$ORIGIN", "${ORIGIN}", *self.package.placeholders)
        for folder in binary.search_path:
            if "/stubs" in folder:
                problem = f"it looks for libraries among the driver's stubs, in {folder}"
            elif folder and not (
                folder.startswith(relocatable) or is_among(folder, self.libraries.folders)
            ):
                problem = f"it looks for libraries in {folder}, a path of the build machine"
            else:
                continue
            yield Problem("rpath", problem, "Keep only paths that start with $ORIGIN.")

    def _gpu_code(self, binary: Binary) -> Iterator[Problem]:
        variant = self.target.variant
        driver_ptx = _numbers(variant.get("driver_ptx", "0"))
        exact = variant.get("exact_gpu_code", "").lower() == "true"
        for arch in self.target.gpu_archs if binary.gpu_code else ():
            gpu = _numbers(arch)
            if not any(c.runs_on(gpu, driver_ptx=driver_ptx, exact=exact) for c in binary.gpu_code):
                held = ", ".join(map(str, sorted(binary.gpu_code)))
                yield Problem(
                    "gpu-code",
                    f"none of its GPU code ({held}) runs on the target's GPU {arch}",
                    f"Compile it for sm_{arch.replace('.', '')}.",
                )


def _numbers(version: str) -> tuple[int, ...]:
    return (*version_key(version), 0, 0)[:2]
