"""Builds and controls the stand-in CUDA runtime, which takes the place of a missing GPU.

Run as a script, it builds the stand-in and prints the variables that turn it on, if it is needed.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
SOURCES = HERE / "stand_in_cuda"
BUILD = HERE / "build" / f"stand_in_cuda-{torch.__version__}"
# It has the driver's name, since PyTorch and Open MPI open that themselves.
LIBRARY = BUILD / "libcuda.so.1"
# For LD_LIBRARY_PATH, in the tests that want it.
NVML = BUILD / "nvml"

is_loaded = str(LIBRARY) in os.environ.get("LD_PRELOAD", "")
is_needed = is_loaded or (torch.version.cuda is not None and not torch.cuda.is_available())
VARIABLES = {"PYTHONPATH": HERE}
if is_needed:
    VARIABLES = {"LD_PRELOAD": LIBRARY, "PYTHONPATH": f"{HERE}:{BUILD}"}
    # conda-forge's Open MPI is CUDA-aware only on request. UCX cannot copy on the stand-in.
    VARIABLES |= {"OMPI_MCA_opal_cuda_support": 1, "OMPI_MCA_pml": "ob1"}
    VARIABLES["OMPI_MCA_btl_smcuda_use_cuda_ipc"] = 0  # As on a Jetson.

required = pytest.mark.skipif(not is_needed, reason="it looks inside the stand-in CUDA runtime")


def _compile(folder, library, *options):
    library.parent.mkdir(parents=True, exist_ok=True)
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-Wall", "-shared", "-fPIC", "-pthread"]
    command += [*folder.glob("*.cpp"), *options, f"-Wl,-soname,{library.name}", "-o", library]
    return subprocess.Popen(command)


@functools.cache
def build():
    entry_points = BUILD / "stand_in_kernels-0.dist-info/entry_points.txt"  # It is written last.
    changed = max(source.stat().st_mtime for source in SOURCES.rglob("*.*"))
    if entry_points.exists() and entry_points.stat().st_mtime > changed:
        return
    package = Path(torch.__file__).parent
    headers = [
        Path(sys.prefix, "targets/x86_64-linux/include"),
        *package.parent.glob("nvidia/cu*/include"),
        package.parent / "triton/backends/nvidia/include",  # NVIDIA's wheels lack the folder crt.
        package / "include",
        Path(sys.prefix, "include"),
    ]
    includes = [f"-isystem{folder}" for folder in headers]
    # The runtime shares its objects with the kernels, and so needs PyTorch's ABI too.
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    for_torch = [f"-L{package}/lib", f"-L{sys.prefix}/lib"]
    for_torch += ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    compilers = [
        _compile(SOURCES, LIBRARY, "-O1", abi, *includes, "-ldl"),
        _compile(SOURCES / "kernels", BUILD / "libkernels.so", abi, *includes, *for_torch),
        _compile(SOURCES / "nvml", NVML / "libnvidia-ml.so.1"),
    ]
    statuses = [compiler.wait() for compiler in compilers]
    assert not any(statuses)
    # With BUILD on its path, `import torch` finds the kernels as it finds our backend.
    shutil.copy(SOURCES / "kernels/stand_in_kernels.py", BUILD)
    entry_points.parent.mkdir(exist_ok=True)
    entry_points.with_name("METADATA").write_text("Name: stand-in-kernels\nVersion: 0\n")
    entry_points.write_text("[torch.backends]\nstand_in = stand_in_kernels:install\n")


def _call(name, *arguments):
    function = ctypes.CDLL(LIBRARY)[f"stand_in_{name}"]
    function.restype = ctypes.c_long
    return function(*arguments)


def count(what):
    """Return a figure of controls.cpp, such as the copies so far."""
    return _call(what)


def devices_touched():
    return [device for device in (0, 1) if _call("contexts") >> device & 1]


@contextlib.contextmanager
def _for_a_while(name, during, after):
    torch.cuda.synchronize()
    if is_loaded:
        _call(name, *during)
    try:
        yield
        torch.cuda.synchronize()
    finally:
        if is_loaded:
            _call(name, *after)


def copies_taking(latency=0.0, jitter=0.0, rate=0.0, seed=1):
    """Give each copy a latency, up to `jitter` seconds more, and a rate in bytes a second."""
    model = [*map(ctypes.c_double, (latency, jitter, rate)), seed]
    return _for_a_while("model_copies", model, [*[ctypes.c_double(0)] * 3, 1])


def strict():
    """Make every call wait for the device, and hold up other threads, if CUDA's may."""
    return _for_a_while("be_strict", [True], [False])


def only_free(size):
    """Leave the board so many more bytes, for the GPU and for pinning together."""
    return _for_a_while("leave_free", [ctypes.c_size_t(size)], [ctypes.c_size_t(-1)])


if __name__ == "__main__" and is_needed:
    build()
    print(*(f"{name}={value}" for name, value in VARIABLES.items()), sep="\n")
