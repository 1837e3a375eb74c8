"""Stands in for the backend in a PyTorch that it does not fit. It touches only public names."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from pytorch_mpi import patching, replacement


def patches(reason: str) -> Iterator[patching.Patch]:
    def refuse_ours(proceed: patching.Proceed, call: patching.Arguments) -> Any:
        if "mpi" in replacement.backends_in(call["backend"]):
            raise RuntimeError(reason)
        if (call["backend"] or not dist.is_initialized()) and replacement.translate(
            call["backend"]
        ):
            raise RuntimeError(f"{reason} To do without it, set PYTORCH_MPI_REPLACES=none.")
        return proceed()

    return patching.in_distributed(
        {
            "init_process_group": patching.wrap(dist.init_process_group, refuse_ours),
            "new_group": patching.wrap(dist.new_group, refuse_ours),
            "is_mpi_available": lambda: False,
        }
    )
