"""Gives `batch_isend_irecv` the handles that the backend which the program has named would give.

NCCL returns one handle for the whole batch, and MPI and Gloo return one for each entry. PyTorch 2.6
goes by the device instead of asking the backend. Every `import torch` imports this.
"""

import functools
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch.distributed as dist


class Handles(list[Any]):
    """One handle for each entry. The one that `pop()` gives also waits for those left in the list.

    Code that was written for NCCL, such as the pipeline schedules of PyTorch 2.6 and 2.7, takes
    that one for the batch's, whichever backend the program names.
    """

    backend: Any

    def pop(self, index: SupportsIndex | None = None, /) -> Any:
        if index is not None:
            return super().pop(index)
        last = super().pop()
        return self.backend._join([last, *self]) if self else last


def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        backend: Any
        try:
            group, device = p2p_op_list[0].group or dist.group.WORLD, p2p_op_list[0].tensor.device
            backend = group._get_backend(device)
        except Exception:  # PyTorch says what is wrong, if anything is.
            backend = None
        if not hasattr(backend, "_acts_as_nccl"):
            return original(p2p_op_list)
        try:
            works = original(p2p_op_list)
        except Exception:
            # PyTorch would go on collecting the group's all-reduces, and never run them.
            if dist.distributed_c10d._world.pg_coalesce_state.pop(group, None) is not None:
                group._end_coalescing(device)
            raise
        if backend._acts_as_nccl(device):
            return [backend._join(works)]
        handles = Handles(works)
        handles.backend = backend
        return handles

    return batch_isend_irecv
