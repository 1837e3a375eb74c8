"""Stands in for the backend in a PyTorch that it does not fit. It touches only public names."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from pytorch_mpi.torch.patches import patching, replacement
from pytorch_mpi.torch.patches.patching import Arguments, Patch, Proceed


def patches(reason: str) -> Iterator[Patch]:
    def refuse_ours(backend: str | None) -> None:
        if "mpi" in replacement.backends_in(backend):
            raise RuntimeError(reason)
        if replacement.translate(backend):
            raise RuntimeError(f"{reason} To do without it, set PYTORCH_MPI_REPLACES=none.")

    def init_process_group(proceed: Proceed, call: Arguments) -> Any:
        refuse_ours(replacement.default_backend(call))
        return proceed()

    def new_group(proceed: Proceed, call: Arguments) -> Any:
        refuse_ours(call["backend"] or dist.get_backend())
        return proceed()

    return patching.in_distributed(
        {
            "init_process_group": patching.wrap(dist.init_process_group, init_process_group),
            "new_group": patching.wrap(dist.new_group, new_group),
            "is_mpi_available": lambda: False,
        }
    )
