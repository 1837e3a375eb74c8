"""The tensors of one collective, and the result that it must give.

Sizes and bus bandwidth are defined as in nccl-tests (doc/PERFORMANCE.md).
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from pytorch_mpi.bench.timing import Refill

# Prime, so that a piece which lands in the wrong place shows.
_PERIOD = 251
_ROOT = 0
# Timed values repeat only after more elements than a piece has.
_TIMED_PERIOD = 1 << 20
# About a gradient's. It leaves even float16 room to grow.
_DEVIATION = 2**-8
_LEAST_COMPRESSED_BYTES = 64 << 10
_IN_PARTS = ("all_gather", "reduce_scatter", "all_to_all")

# PyTorch 2.13 renamed these.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def bus_factor(operation: str, ranks: int) -> float:
    """Return the bytes that must cross a rank's link, for each byte of the whole tensor."""
    if operation == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if operation in _IN_PARTS else 1.0


class Case:
    """One collective among all ranks. `size` is rounded up to whole elements and equal parts."""

    def __init__(self, operation: str, dtype: str, size: int, device: str = "cpu") -> None:
        self.operation = operation
        self.dtype_name = dtype
        self._dtype = getattr(torch, dtype)
        self._rank: int = dist.get_rank()
        self._ranks: int = dist.get_world_size()
        parts = self._ranks if operation in _IN_PARTS else 1
        self._part: int = -(-size // (self._dtype.itemsize * parts))
        self.elements = self._part * parts
        self.bytes: int = self.elements * self._dtype.itemsize

        new = functools.partial(torch.zeros, dtype=self._dtype, device=device)
        self.input = self.output = new(self._part if operation == "all_gather" else self.elements)
        if operation in _IN_PARTS:
            self.output = new(self._part if operation == "reduce_scatter" else self.elements)

    def call_on(self, group: dist.ProcessGroup) -> Callable[[], object]:
        collective, *arguments = {
            "all_reduce": (dist.all_reduce, self.input),
            "all_gather": (_all_gather, self.output, self.input),
            "reduce_scatter": (_reduce_scatter, self.output, self.input),
            "broadcast": (dist.broadcast, self.input, _ROOT),
            "reduce": (dist.reduce, self.input, _ROOT),
            "all_to_all": (dist.all_to_all_single, self.output, self.input),
        }[self.operation]
        return functools.partial(collective, *arguments, group=group)

    def is_right(self, call: Callable[[], object]) -> bool:
        """Run `call` on values that differ by rank and by index, and check this rank's result."""
        self.output.zero_()
        self.input.copy_(self._tile(self._pattern(self._rank), self.input.numel()))
        call()
        has_result = self.operation != "reduce" or self._rank == _ROOT
        return not has_result or torch.equal(self.output.cpu(), self._expected())

    def refill(self) -> Refill:
        """Return values to time with: normal floats or random bits, as zeros flatter a codec."""
        length = min(self.input.numel(), _TIMED_PERIOD)
        generator = torch.Generator().manual_seed(self._rank)
        if self._dtype.is_floating_point:
            values = (torch.randn(length, generator=generator) * _DEVIATION).to(self._dtype)
            doublings = math.log2(torch.finfo(self._dtype).max) - math.log2(8 * _DEVIATION)
        else:
            shape = (length * self._dtype.itemsize,)
            values = torch.randint(256, shape, generator=generator).byte().view(self._dtype)
            doublings = self._dtype.itemsize
        values = values.to(self.input.device)

        def restore() -> None:
            for part in self.input.split(length):
                part.copy_(values[: len(part)])
            if values.is_cuda:
                torch.cuda.synchronize()

        if self.operation != "all_reduce" or self.bytes < _LEAST_COMPRESSED_BYTES:
            return Refill(restore)
        # Each call multiplies the sum by the ranks, until floats are infinite and integers zero.
        return Refill(restore, doublings // math.log2(self._ranks))

    def _expected(self) -> torch.Tensor:
        patterns = [self._pattern(rank) for rank in range(self._ranks)]
        own_start = self._rank * self._part
        if self.operation == "broadcast":
            return self._tile(patterns[_ROOT], self.elements)
        if self.operation in ("all_gather", "all_to_all"):
            start = own_start if self.operation == "all_to_all" else 0
            return torch.cat([self._tile(pattern, self._part, start) for pattern in patterns])
        start = own_start if self.operation == "reduce_scatter" else 0
        return self._tile(torch.stack(patterns).sum(0), self._part, start)

    def _pattern(self, rank: int) -> torch.Tensor:
        """Return whole numbers so small that every type holds their sum over the ranks."""
        largest = max(2, 127 // self._ranks)
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(1, largest + 1, (_PERIOD,), generator=generator)

    def _tile(self, pattern: torch.Tensor, length: int, start: int = 0) -> torch.Tensor:
        period = pattern.roll(-(start % _PERIOD)).to(self._dtype)
        return period.repeat(length // _PERIOD + 1)[:length]
