"""Averages one bucket of one step over the ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pytorch_mpi.torch.callback_order import then_in_background
from pytorch_mpi.torch.gradients.factoring import Factoring
from pytorch_mpi.torch.gradients.matrix import Matrix


@contextlib.contextmanager
def plainly(device: torch.device) -> Iterator[None]:
    """A program may call backward() under autocast."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextlib.contextmanager
def _on_own_stream(device: torch.device) -> Iterator[None]:
    """A callback gets any of 32 streams, each of which would keep its own cache of memory."""
    if device.type != "cuda":
        yield
        return
    given, own = torch.cuda.current_stream(device), _stream_of(device)
    own.wait_stream(given)
    with torch.cuda.stream(own):
        yield
    given.wait_stream(own)


@functools.cache
def _stream_of(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class Exchange:
    """Making it starts the exact average of the tensors that travel whole."""

    def __init__(
        self,
        group: Any,
        bucket: Any,
        matrices: Sequence[Matrix | None],
        scale: torch.Tensor | float,
        *,
        is_working: bool,
    ) -> None:
        self._group, self._scale, self._buffer = group, scale, bucket.buffer()
        self._owner, device = bucket.index() % group.size(), self._buffer.device
        parts = list(zip(matrices, _split(bucket), strict=True))
        self._whole = [values for matrix, values in parts if not (matrix or values.is_sparse)]
        self._factored = [(matrix, values.view(matrix.shape)) for matrix, values in parts if matrix]
        # The padding gives each rank an equal slice, and counts the ranks that still have inputs.
        self._length = sum(map(len, self._whole))
        padding = (group.size() - self._length % group.size(),)
        count = torch.full(padding, is_working, dtype=self._buffer.dtype, device=device)
        self._exact = torch.cat([*self._whole, count])
        self._exact[: self._length].div_(group.size())
        sparse = [self._buffer.div_(group.size())] if self._buffer.is_sparse else []
        self._sums = [dist.all_reduce(each, group=group, async_op=True) for each in sparse]
        # A small all-reduce would save a delay by sending all of it to every rank.
        slices = list(self._exact.chunk(group.size()))
        own = torch.empty_like(slices[0])
        self._sums.append(dist.reduce_scatter(own, slices, group=group, async_op=True))
        self._sums.append(dist.all_gather(slices, own, group, async_op=True))
        self._in_background: Any = None
        self._norms = self._bases = torch.empty(0, dtype=torch.float32, device=device)
        self._means: Callable[[], torch.Tensor] | None = None
        self.result: Any = torch.futures.Future(devices=None if device.type == "cpu" else [device])

    def factor_in_background(self) -> None:
        def run(summed: Any) -> list[torch.Tensor]:
            """What it makes leaves through its future, which keeps that memory from reuse."""
            summed.value()
            with plainly(self._buffer.device), _on_own_stream(self._buffer.device):
                factoring = Factoring(self._group, self._owner, self._factored, self._scale)
                return [factoring.norms, factoring.bases, factoring.conclude()]

        if self._factored:
            self._in_background = then_in_background(self._sums[-1].get_future(), run)

    def factor(self) -> None:
        """Return while the coefficients travel."""
        if self._factored:
            factoring = Factoring(self._group, self._owner, self._factored, self._scale)
            self._norms, self._bases = factoring.norms, factoring.bases
            self._means = factoring.conclude

    def await_bases(self) -> torch.Tensor:
        """Return whether all ranks' gradients are finite."""
        for each in self._sums:
            each.wait()
        if self._in_background:
            self._norms, self._bases, means = self._in_background.wait()
            self._means = lambda: means
        sparse = [self._buffer._values()] if self._buffer.is_sparse else []
        return torch.stack([t.isfinite().all() for t in (self._exact, self._bases, *sparse)]).all()

    def find_used(self) -> list[bool]:
        return list((self._norms > 0).tolist())

    def count_working(self) -> int:
        return round(float(self._exact[-1].real))

    def finish(self, used: Sequence[bool], gain: float, *, is_kept: bool) -> None:
        """Unless the step `is_kept`, it leaves no trace, since the program will skip it."""
        if self._whole:
            averages = self._exact[: self._length].split([len(each) for each in self._whole])
            torch._foreach_copy_(self._whole, averages)
        if self._means:
            bases = self._bases.split([min(matrix.shape) for matrix, _ in self._factored])
            means = self._means().split([max(matrix.shape) for matrix, _ in self._factored])
            for (matrix, values), is_used, basis, mean in zip(
                self._factored, used, bases, means, strict=True
            ):
                if is_kept and is_used:
                    matrix.keep_error(values, self._scale)
                if is_kept:
                    matrix.keep_guess(mean)
                matrix.restore(values, basis, mean)
        self.result.set_result(self._buffer if gain == 1 else self._buffer.mul_(gain))


def _split(bucket: Any) -> Sequence[torch.Tensor]:
    buffer = bucket.buffer()
    if buffer.is_sparse:
        return [buffer]
    # Complex gradients may lie there as pairs of reals.
    reals = 1 if buffer.is_complex() else 2
    lengths = [each.numel() * (reals if each.is_complex() else 1) for each in bucket.parameters()]
    return list(buffer.split(lengths))
