"""The plug-in that vLLM loads in each of its processes, whoever has started it.

On a GPU, vLLM calls NCCL's library itself, and so goes round a backend that stands in for NCCL.
"""

import os

_COMMUNICATOR = f"{__name__}.communicator.Communicator"


def register() -> None:
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        return
    import torch.distributed as dist

    from pytorch_mpi import settings

    if settings.replaces() is None and not dist.is_nccl_available():
        # vLLM asks first, and would go on to Gloo.
        os.environ["PYTORCH_MPI_REPLACES"] = "nccl"
    # A platform plug-in would take the place of CUDA's platform, where NCCL works too.
    platform = type(current_platform)
    vllms_choice = platform.get_device_communicator_cls

    def choose(_: type) -> str:
        return _COMMUNICATOR if _stands_in_for_nccl() else str(vllms_choice())

    platform.get_device_communicator_cls = classmethod(choose)


def _stands_in_for_nccl() -> bool:
    """The ranks have agreed on that by now, as they made the default group."""
    import torch.distributed as dist

    from pytorch_mpi.torch.patches.groups import carries_cuda

    return carries_cuda(dist.group.WORLD)
