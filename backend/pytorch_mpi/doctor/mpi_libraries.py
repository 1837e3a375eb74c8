"""The versions of MPI's and UCX's libraries, and what their plug-ins lack."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

_GPU_PLUGIN = re.compile("cuda|gpu|gdr")
_RDMA_PLUGIN = re.compile(r"uct_(ib|rdmacm)")
# Our recipe's order-atomics.patch adds this to the version.
_PATCHED = " (ordered atomics)"


def mpi_version(library: str) -> str:
    buffer = ctypes.create_string_buffer(8192)
    ctypes.CDLL(library).MPI_Get_library_version(buffer, ctypes.byref(ctypes.c_int()))
    text = buffer.value.decode(errors="replace")
    # The rest names the machine that built it.
    return re.split(r"[,\n]", text)[0] + _PATCHED * (_PATCHED in text)


def is_unsafe_with_threads(version: str, machine: str) -> bool:
    """See https://github.com/open-mpi/ompi/issues/13761."""
    found = re.match(r"Open MPI v(\d+)\.(\d+)\.(\d+)", version)
    is_old = found is not None and tuple(map(int, found.groups())) < (5, 0, 11)
    return is_old and machine == "aarch64" and _PATCHED not in version


def ucx_version(library: str) -> str:
    function = ctypes.CDLL(library).ucp_get_version_string
    function.restype = ctypes.c_char_p
    return f"UCX {function().decode()}"


def find_missing(folder: Path, *, has_gpu: bool, has_rdma: bool) -> list[str]:
    """Return the libraries that this hardware's plug-ins under `folder` need, and cannot find.

    One that is too old is named with the version of its interface that it lacks.
    """
    plugins = [*folder.glob("openmpi/*.so"), *folder.glob("ucx/*.so.0")]
    needed = [each for each in plugins if has_gpu or not _GPU_PLUGIN.search(each.name)]
    needed = [each for each in needed if has_rdma or not _RDMA_PLUGIN.search(each.name)]
    if not needed or not shutil.which("ldd"):
        return []
    listing = subprocess.run(
        ["ldd", *needed], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"}
    )
    absent = re.findall(r"(\S+) => not found", listing.stdout)
    old = re.findall(r"([^/\s]+): version `(\S+)' not found", listing.stdout + listing.stderr)
    return sorted({*absent, *(f"a newer {name} ({version})" for name, version in old)})
