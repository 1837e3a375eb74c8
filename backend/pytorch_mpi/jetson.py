"""Recognises a Jetson board, also from inside a container."""

import ctypes
import functools
from pathlib import Path


def is_jetson(root: Path = Path("/")) -> bool:
    return any((root / name).exists() for name in ("etc/nv_tegra_release", "dev/nvmap"))


@functools.cache
def fails_nccl() -> bool:
    """Make the calls of NVML with which NCCL starts. An Orin lacks the last, and a Thor has it."""
    if not is_jetson():
        return False
    gpu, status = ctypes.c_void_p(), ctypes.c_int()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        return bool(
            nvml.nvmlInit_v2()
            or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu))
            or nvml.nvmlDeviceGetP2PStatus(gpu, gpu, 0, ctypes.byref(status))
        )
    except (OSError, AttributeError):
        return True
