"""Lets DistributedDataParallel's quantization hooks run, which are written for NCCL alone.

They take the value of an all-gather's future for one stacked tensor. Ours, like Gloo's, is the list
of outputs. So in their module, an all-gather of ours becomes one into a single tensor.
"""

from typing import Any

import torch
import torch.distributed as dist


class _Distributed:
    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    @staticmethod
    def all_gather(outputs: list[torch.Tensor], own: torch.Tensor, **options: Any) -> Any:
        if options["group"]._get_backend(own.device).name() != "mpi":
            return dist.all_gather(outputs, own, **options)
        # PyTorch 2.13 renamed it.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        stacked = own.new_empty(len(outputs), *own.shape)
        # They read the list too.
        outputs[:] = stacked.unbind()
        return gather(stacked, own, **options)


def adapt() -> None:
    from torch.distributed.algorithms.ddp_comm_hooks import quantization_hooks

    quantization_hooks.dist = _Distributed()
