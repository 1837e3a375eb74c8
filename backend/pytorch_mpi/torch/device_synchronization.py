"""Makes synchronising a GPU wait for its unfinished calls, as it does for NCCL's kernels.

CUDA knows nothing of a call that the host waits for. PyTorch's public functions look these two up
at each call, so it does not matter when a program has imported them.
"""

import functools
from collections.abc import Callable
from types import ModuleType

import torch


@functools.cache
def install(native: ModuleType) -> None:
    def finishing_calls(synchronize: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(synchronize)
        def wrapped(*index: int) -> None:
            native.finish_calls_on_accelerator(index[0] if index else torch.cuda.current_device())
            synchronize(*index)

        return wrapped

    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        if hasattr(torch._C, name):  # A build without CUDA lacks the first.
            setattr(torch._C, name, finishing_calls(getattr(torch._C, name)))
