"""Builds and controls the stand-in CUDA runtime, which takes the place of a missing GPU.

Run as a script, it builds the stand-in and prints the variables that turn it on, if it is needed.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
# It has the driver's name, since PyTorch and Open MPI open that themselves.
LIBRARY = HERE / "build" / f"stand_in_cuda-{torch.version.cuda}" / "libcuda.so.1"

is_loaded = str(LIBRARY) in os.environ.get("LD_PRELOAD", "")
is_needed = is_loaded or (torch.version.cuda is not None and not torch.cuda.is_available())
VARIABLES = {}
if is_needed:
    # conda-forge's Open MPI is CUDA-aware only on request. UCX needs more than the stand-in has.
    VARIABLES = {"LD_PRELOAD": LIBRARY, "OMPI_MCA_opal_cuda_support": 1, "OMPI_MCA_pml": "ob1"}
    VARIABLES["OMPI_MCA_btl_smcuda_use_cuda_ipc"] = 0  # As on a Jetson.

required = pytest.mark.skipif(not is_needed, reason="it looks inside the stand-in CUDA runtime")


@functools.cache
def build():
    packages = Path(torch.__file__).parents[1]
    headers = [
        Path(sys.prefix, "targets/x86_64-linux/include"),
        *packages.glob("nvidia/cu*/include"),
        packages / "triton/backends/nvidia/include",  # NVIDIA's wheels lack the folder crt.
    ]
    sources = sorted((HERE / "stand_in_cuda").iterdir())
    if LIBRARY.exists() and all(s.stat().st_mtime < LIBRARY.stat().st_mtime for s in sources):
        return
    LIBRARY.parent.mkdir(parents=True, exist_ok=True)
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-Wall", "-shared", "-fPIC"]
    command += [f"-isystem{folder}" for folder in headers]
    command += [source for source in sources if source.suffix == ".cpp"]
    command += ["-pthread", "-ldl", f"-Wl,-soname,{LIBRARY.name}", "-o", LIBRARY]
    subprocess.run(command, check=True)


def _call(name, *arguments):
    function = ctypes.CDLL(LIBRARY)[f"stand_in_{name}"]
    function.restype = ctypes.c_long
    return function(*arguments)


def count(what):
    """Return the copies, pinned_allocations or pinned_bytes so far, or the unfinished_copies."""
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


@contextlib.contextmanager
def strided_copies():
    """Supply the kernel that copies tensors which are not contiguous."""
    if not is_loaded:
        yield
        return
    plain_copy = torch.library.get_kernel("aten::copy_", "CUDA")

    def addresses(tensor):
        found = torch.tensor(tensor.data_ptr())
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            found = found.unsqueeze(-1) + torch.arange(length) * stride * tensor.itemsize
        return found.contiguous()

    def copy(keys, to, source, non_blocking=False):
        if to.is_contiguous() and source.is_contiguous():
            return plain_copy.call_boxed(keys, to, source, non_blocking)
        assert (to.shape, to.dtype) == (source.shape, source.dtype)
        stream = torch.cuda.current_stream((to if to.is_cuda else source).device)
        lists = addresses(to), addresses(source)
        words = [stream.cuda_stream, *(each.data_ptr() for each in lists), to.numel(), to.itemsize]
        _call("copy_elements", *map(ctypes.c_size_t, words))
        if to.is_cpu or source.is_cpu:
            stream.synchronize()
        return to

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("copy_", copy, "CUDA", with_keyset=True)
        yield


if __name__ == "__main__" and is_needed:
    build()
    print(*(f"{name}={value}" for name, value in VARIABLES.items()), sep="\n")
