"""Fails unless the Arm backend in a channel converts float16 and bfloat16 with vector code."""

import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile
from rattler.package_streaming import extract

# The encodings, without their two registers.
REGISTER_BITS = 10
WANTED = {
    "fcvtl .4s, .4h (from float16)": 0x0E217800,
    "fcvtn .4h, .4s (to float16)": 0x0E216800,
    "shll .4s, .4h, #16 (from bfloat16)": 0x2E613800,
}


def missing_from(library):
    with library.open("rb") as file:
        words = memoryview(ELFFile(file).get_section_by_name(".text").data()).cast("I")
    present = {word >> REGISTER_BITS for word in words}
    return [name for name, code in WANTED.items() if code >> REGISTER_BITS not in present]


def main(channel):
    packages = Path(channel, "linux-aarch64").glob("pytorch-mpi-*.conda")
    with tempfile.TemporaryDirectory() as folder:
        extract(max(packages, key=lambda package: package.stat().st_mtime), folder)
        [library] = Path(folder).rglob("pytorch_mpi/_C.*.so")
        if missing := missing_from(library):
            sys.exit(f"The backend has no {'; no '.join(missing)}.")


if __name__ == "__main__":
    main(sys.argv[1])
