"""The ranks' conversation about some matrices, which ends with the factors of their means."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from pytorch_mpi.torch.gradients.matrix import Matrix, find_bases
from pytorch_mpi.torch.gradients.packing import pack, unpack


class Factoring:
    """It leaves in each gradient what this rank has not sent of it and of its carried error.

    The factors of all matrices lie one below the other, and each rank averages a slice of the rows.
    """

    def __init__(
        self,
        group: Any,
        owner: int,
        gradients: Sequence[tuple[Matrix, torch.Tensor]],
        scale: torch.Tensor | float,
    ) -> None:
        """Agree on the bases, which `owner` works out, and start sending the coefficients."""
        self._group, self._gradients = group, gradients
        norms = [matrix.add_error(values, scale) for matrix, values in gradients]
        self.norms = torch.stack(norms)
        # Zero times the norm spreads an overflow to the whole sketch, and so to every rank.
        sketches = [
            m.sketch(values) + 0 * n for (m, values), n in zip(gradients, norms, strict=True)
        ]
        self._short = [len(each) for each in sketches]
        self.bases = self._agree_on_bases(sketches, owner)
        pairs = zip(gradients, self.bases.split(self._short), strict=True)
        coefficients = [matrix.project(values, basis) for (matrix, values), basis in pairs]
        self._long = [len(each) for each in coefficients]
        self._own = self._pack_in_slices(coefficients)
        self._scattering = self._scatter(self._own)

    def conclude(self) -> torch.Tensor:
        """Return the mean coefficients."""
        group, rows = self._group, sum(self._long)
        mean = _average(self._scattering)
        packed, gathered = pack(mean), torch.empty_like(self._own)
        gathering = dist.all_gather(list(gathered.unbind()), packed, group, async_op=True)
        sent = unpack(self._own)
        # The rank that has rounded a slice's mean carries that error too.
        sent[group.rank()].add_(unpack(packed) - mean, alpha=group.size())
        factors = self.bases.split(self._short), sent.flatten(0, 1)[:rows].split(self._long)
        for (matrix, values), basis, own in zip(self._gradients, *factors, strict=True):
            matrix.subtract(values, basis, own)
        gathering.wait()
        return unpack(gathered).flatten(0, 1)[:rows]

    def _agree_on_bases(self, sketches: list[torch.Tensor], owner: int) -> torch.Tensor:
        """One rank works them out, since two kinds of board would not get the same ones."""
        group, own = self._group, pack(_average(self._scatter(self._pack_in_slices(sketches))))
        root, is_owner = dist.get_global_rank(group, owner), group.rank() == owner
        gathered = own.new_empty(group.size(), *own.shape)
        dist.gather(own, list(gathered.unbind()) if is_owner else None, root, group)
        packed = gathered.flatten(0, 1)[: sum(self._short)]
        if is_owner:
            packed = pack(find_bases(unpack(packed).split(self._short)))
        dist.broadcast(packed, root, group)
        return unpack(packed)

    def _pack_in_slices(self, factors: list[torch.Tensor]) -> torch.Tensor:
        size, (_, width) = self._group.size(), factors[0].shape
        padding = factors[0].new_zeros(-sum(map(len, factors)) % size, width)
        return pack(torch.cat([*factors, padding])).unflatten(0, (size, -1))

    def _scatter(self, slices: torch.Tensor) -> tuple[Any, torch.Tensor]:
        received = torch.empty_like(slices)
        return dist.all_to_all_single(received, slices, group=self._group, async_op=True), received


def _average(scattering: tuple[Any, torch.Tensor]) -> torch.Tensor:
    work, slices = scattering
    work.wait()
    return unpack(slices).mean(0)
