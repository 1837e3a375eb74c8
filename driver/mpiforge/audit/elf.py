"""What a compiled file is for, and what it needs."""

import mmap
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection

from mpiforge.audit.fatbin import GpuCode, read_gpu_code


@dataclass(frozen=True)
class Binary:
    machine: str
    soname: str | None
    needed: tuple[str, ...]
    search_path: tuple[str, ...]
    # Symbol versions, such as GLIBC_2.34.
    versions_needed: frozenset[str]
    versions_defined: frozenset[str]
    gpu_code: frozenset[GpuCode]


def read_binary(path: Path) -> Binary | None:
    """Return None for other kinds of file. Raises ValueError for a damaged one."""
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _describe(ELFFile(file), data)
            except (ELFError, ConstructError, OverflowError, AssertionError, OSError) as error:
                raise ValueError(f"it is cut short or damaged ({error})") from None


def _describe(elf: ELFFile, data: mmap.mmap) -> Binary:
    tags: dict[str, list[str]] = {"needed": [], "soname": [], "rpath": [], "runpath": []}
    for segment in elf.iter_segments():
        if isinstance(segment, DynamicSegment):
            for tag in segment.iter_tags():
                for name, values in tags.items():
                    values.extend([getattr(tag, name)] if hasattr(tag, name) else [])
    needed: set[str] = set()
    defined: set[str] = set()
    gpu_code: set[GpuCode] = set()
    for section in elf.iter_sections():
        if isinstance(section, GNUVerNeedSection):
            needed.update(name.name for _, names in section.iter_versions() for name in names)
        elif isinstance(section, GNUVerDefSection):
            defined.update(name.name for _, names in section.iter_versions() for name in names)
        elif section.name in (".nv_fatbin", "__nv_relfatbin"):
            start = section["sh_offset"]
            gpu_code.update(read_gpu_code(data, start, min(start + section["sh_size"], len(data))))
    return Binary(
        machine=str(elf["e_machine"]).removeprefix("EM_").lower(),
        soname=next(iter(tags["soname"]), None),
        needed=tuple(tags["needed"]),
        search_path=tuple(p for paths in tags["rpath"] + tags["runpath"] for p in paths.split(":")),
        versions_needed=frozenset(needed),
        versions_defined=frozenset(defined),
        gpu_code=frozenset(gpu_code),
    )
