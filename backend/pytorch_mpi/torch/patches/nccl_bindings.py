"""Gives a PyTorch without NCCL the bindings that programs use once they believe that it has it."""

import copy
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from pytorch_mpi.torch.patches.patching import Patch

# The first with bfloat16, AVG and PREMUL_SUM. Libraries take a later one to promise more.
_NCCL_VERSION = (2, 11, 4)
_NCCL_CONFIG_UNDEF_INT = -(2**31)
_BackendOptions: Any = torch._C._distributed_c10d.Backend.Options


class ProcessGroupNCCL:
    """No group is of this class. It only holds the options, which have no effect."""

    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = 0, 1, 2

    class NCCLConfig(SimpleNamespace):
        blocking = cga_cluster_size = min_ctas = max_ctas = split_share = _NCCL_CONFIG_UNDEF_INT
        net_name = None

    class Options(_BackendOptions):  # type: ignore[misc]
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__("nccl")
            self.is_high_priority_stream = is_high_priority_stream
            self.config = ProcessGroupNCCL.NCCLConfig()
            self.split_from = None

        def __getstate__(self) -> dict[str, Any]:
            inherited = {
                name: getattr(self, name)
                for name, member in vars(_BackendOptions).items()
                if isinstance(member, property) and member.fset
            }
            # PyTorch's class holds its config by value, so even a shallow copy has its own.
            return inherited | vars(self) | {"config": copy.copy(self.config)}

        def __setstate__(self, state: dict[str, Any]) -> None:
            for name, value in state.items():
                setattr(self, name, value)

        def __reduce__(self) -> tuple[Any, ...]:
            return type(self), (), self.__getstate__()

        # Newer releases have these two in the base class, where they would copy only its part.
        def __copy__(self) -> "ProcessGroupNCCL.Options":
            twin = type(self)()
            twin.__setstate__(self.__getstate__())
            return twin

        def __deepcopy__(self, memo: dict[int, Any]) -> "ProcessGroupNCCL.Options":
            return self.__copy__()

    def __init__(self, *_: Any, **__: Any) -> None:
        raise RuntimeError(
            "This PyTorch has no NCCL, so a ProcessGroupNCCL cannot be made directly. Use "
            'dist.init_process_group("nccl") or dist.new_group, which the mpi backend carries.'
        )


def patches(is_nccl_available: Callable[[], bool]) -> Iterator[Patch]:
    bindings = torch._C._distributed_c10d
    for module in (bindings, dist, dist.distributed_c10d):
        yield Patch(module, "ProcessGroupNCCL", ProcessGroupNCCL)
    if not hasattr(bindings, "_hash_tensors"):
        yield Patch(bindings, "_hash_tensors", _hash_tensors)
    original = torch.cuda.nccl.version

    @functools.wraps(original)
    def version() -> Any:
        return _NCCL_VERSION if is_nccl_available() else original()

    yield Patch(torch.cuda.nccl, "version", version)


def _hash_tensors(tensors: Iterable[torch.Tensor]) -> int:
    """With TORCH_DISTRIBUTED_DEBUG=DETAIL, NCCL's object collectives log this of their bytes."""
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy(), checksum)
    return checksum
