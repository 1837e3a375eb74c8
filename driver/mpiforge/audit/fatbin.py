"""Lists the GPU code in CUDA fat binaries, and decides where it can run."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_MAGIC = struct.pack("<I", 0xBA55ED50)
# Magic, version, header size, size of all entries.
_CONTAINER = struct.Struct("<4sHHQ")
# Kind, header size, payload size, minor and major code version, architecture, flags.
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_PTX, _CUBIN = 1, 2
_SUFFIX_FLAGS = {0x100000: "a", 0x200000: "f"}


@dataclass(frozen=True, order=True)
class GpuCode:
    arch: tuple[int, int]
    # "a" runs on that very GPU only, and "f" within its family.
    suffix: str
    # The PTX version, or () for machine code.
    ptx: tuple[int, ...]

    def __str__(self) -> str:
        name = f"{self.arch[0]}{self.arch[1]}{self.suffix}"
        return f"compute_{name} (PTX {self.ptx[0]}.{self.ptx[1]})" if self.ptx else f"sm_{name}"

    def runs_on(self, gpu: tuple[int, ...], *, driver_ptx: tuple[int, ...], exact: bool) -> bool:
        """`exact` is for Jetsons before CUDA 13, which run machine code for their own GPU only."""
        if self.ptx > driver_ptx:
            return False
        if self.suffix == "a" or (exact and not self.ptx):
            return gpu == self.arch
        if self.suffix == "f" or not self.ptx:
            return gpu[0] == self.arch[0] and gpu >= self.arch
        return gpu >= self.arch


def read_gpu_code(data: bytes | mmap.mmap, start: int, end: int) -> Iterator[GpuCode]:
    """Walk the containers between two offsets. Raises ValueError on one that is damaged."""
    position = start
    while (position := data.find(_MAGIC, position, end)) >= 0:
        _, _, header, size = _unpack(_CONTAINER, data, position, end)
        position += header
        last = position + size
        if header < _CONTAINER.size or last > end:
            raise ValueError("a fat binary is cut short")
        while position < last:
            kind, header, size, minor, major, arch, flags = _unpack(_ENTRY, data, position, last)
            if header < _ENTRY.size:
                raise ValueError("a fat binary is damaged")
            if kind in (_PTX, _CUBIN):
                suffix = "".join(letter for bit, letter in _SUFFIX_FLAGS.items() if flags & bit)
                yield GpuCode(divmod(arch, 10), suffix, (major, minor) if kind == _PTX else ())
            position += header + size
        position = last


def _unpack(layout: struct.Struct, data: bytes | mmap.mmap, at: int, end: int) -> tuple[int, ...]:
    if at + layout.size > end:
        raise ValueError("a fat binary is cut short")
    return layout.unpack_from(data, at)
