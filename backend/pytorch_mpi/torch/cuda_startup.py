"""Gives Open MPI the same transport, whether a program turns to its GPU before or after start-up.

Open MPI 5 prefers `smcuda` within a machine, but only if CUDA has a context when MPI starts:
https://github.com/open-mpi/ompi/issues/13354
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

import torch

from pytorch_mpi.settings import Settings

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def local_gpu() -> int:
    """Return the GPU that a rank takes by convention."""
    numbers = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return int(next(filter(str.isdecimal, numbers), "0")) % int(torch.cuda.device_count())


@contextlib.contextmanager
def init_cuda_for_mpi(chosen: Settings) -> Iterator[None]:
    """Start MPI inside this. A variable that the user has set stays as it is."""
    defaults = {}
    if chosen.device_path == "direct":
        _make_context()
    else:
        defaults["OMPI_MCA_btl_smcuda_exclusivity"] = "0"
        # Both would ask CUDA about our buffers, on a thread that a stream may be waiting for.
        defaults["OMPI_MCA_accelerator"] = "null"
        if torch.version.cuda:
            with contextlib.suppress(OSError):  # Without a driver, UCX 1.13 would warn of the name.
                ctypes.CDLL("libcuda.so.1")
                defaults["UCX_TLS"] = "^cuda"
    added = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _make_context() -> None:
    if torch.cuda.is_available():
        if not torch.cuda.is_initialized():
            torch.cuda.set_device(local_gpu())
        torch.cuda.current_stream().query()
