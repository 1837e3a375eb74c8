"""The communication hook of one model, and what it carries from step to step."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytorch_mpi.torch.gradients import loss_scale, sizes
from pytorch_mpi.torch.gradients.exchange import Exchange, plainly
from pytorch_mpi.torch.gradients.matrix import Matrix
from pytorch_mpi.torch.patches.patching import untraced


class Compressor:
    def __init__(self, model: Any, parameters: Sequence[torch.Tensor], width: int) -> None:
        self._model, self._group = weakref.ref(model), model.process_group
        # By parameter, since DDP rearranges its buckets after the first step.
        self.matrices = {
            each: Matrix(sizes.as_matrix(each), width, each.detach()) for each in parameters
        }
        self._exchanges: list[Exchange] = []
        # Whether this rank has run out of inputs under Join, and only answers the others.
        self.has_joined = False
        self._successor: Callable[[Any], Any] | None = None

    def give_way(self, hook: Callable[[Any], Any] | None) -> None:
        """DDP takes one hook in its life, so ours stays. Without a successor, it is exact."""
        self._successor, self.matrices = hook, {}

    @untraced
    def reduce(self, bucket: Any) -> Any:
        if self._successor:
            return self._successor(bucket)
        if bucket.index() == 0:  # A backward pass may have failed half-way.
            self._exchanges = []
        matrices = [self.matrices.get(each) for each in bucket.parameters()]
        with plainly(bucket.buffer().device):
            scale, is_working = loss_scale.current(), not self.has_joined
            exchange = Exchange(self._group, bucket, matrices, scale, is_working=is_working)
            self._exchanges.append(exchange)
            if bucket.is_last():
                exchange.factor()
                self._finish()
            else:
                exchange.factor_in_background()
        return exchange.result

    def _finish(self) -> None:
        """No bucket may keep its error before it is known that none has overflowed."""
        exchanges, self._exchanges = self._exchanges, []
        are_finite = [each.await_bases() for each in exchanges]
        # The host reads all that it needs first, and can then run ahead of the GPU again.
        is_kept, used = all(are_finite), [each.find_used() for each in exchanges]
        gain = 1.0
        if not getattr(self._model(), "_divide_by_initial_world_size", True):
            gain = self._group.size() / exchanges[-1].count_working()
        for exchange, own in zip(exchanges, used, strict=True):
            exchange.finish(own, gain, is_kept=is_kept)
