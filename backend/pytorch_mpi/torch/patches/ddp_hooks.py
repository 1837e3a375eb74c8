"""Lets those of DistributedDataParallel's hooks run that are written for NCCL alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import quantization_hooks


class _Distributed:
    """The quantization hooks take an all-gather's future for one stacked tensor, not for a list."""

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


def _to_its_end(hook: Callable[..., Any], state: object, bucket: object) -> Any:
    future = hook(state, bucket)
    future.wait()
    return future


def adapt(hook: Callable[..., Any], state: object) -> Callable[..., Any]:
    quantization_hooks.dist = _Distributed()
    # Their last callback frees what is still in use: memory that its own kernels read, or with
    # PowerSGD the next bucket's factors. So the backward pass must not go on meanwhile.
    is_quantizing = getattr(hook, "__module__", "") == quantization_hooks.__name__
    if is_quantizing or getattr(state, "warm_start", None) is False:
        hook = functools.update_wrapper(functools.partial(_to_its_end, hook), hook)
    # PyTorch knows its bfloat16 hooks by name, and refuses them wherever NCCL is missing.
    if getattr(hook, "__name__", "").startswith("bf16_compress"):
        hook = functools.update_wrapper(functools.partial(hook), hook)
        hook.__name__ = "hook"
    return hook
