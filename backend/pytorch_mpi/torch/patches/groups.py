"""Finds our backend in a process group."""

import sys
from typing import Any

import torch.distributed as dist


def is_ours(backend: object) -> bool:
    return type(backend).__module__ == "pytorch_mpi._C"


def carries_cuda(group: Any) -> bool:
    return bool(backends_of(group)) and any(
        device.type == "cuda" and is_ours(group._get_backend(device))
        for device in group._device_types
    )


def backends_of(group: Any) -> list[Any]:
    """Return none before the extension is loaded, since none can then be ours."""
    is_group = "pytorch_mpi._C" in sys.modules and isinstance(group, dist.ProcessGroup)
    return [group._get_backend(device) for device in group._device_types] if is_group else []
