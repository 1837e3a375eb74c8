"""Estimates what a model's gradients would cost to exchange, also where they are not."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pytorch_mpi import settings
from pytorch_mpi.torch import extension
from pytorch_mpi.torch.gradients import sizes
from pytorch_mpi.torch.gradients.exchange import plainly
from pytorch_mpi.torch.gradients.matrix import Matrix
from pytorch_mpi.torch.gradients.packing import pack, unpack
from pytorch_mpi.torch.steps.clock import Moment

# A larger matrix is tried in part, so that measuring cannot exhaust a board's memory.
_MOST_TRIED = 1 << 21
_TRIES = 3
_SAMPLE_LENGTH = 1 << 18


class Cost(NamedTuple):
    bytes: int
    factored_bytes: int
    compressing_seconds: float


def of_each(parameters: Sequence[torch.Tensor]) -> dict[torch.Tensor, Cost]:
    width = settings.gradient_rank() or sizes.choose_width(parameters)

    def cost(parameter: torch.Tensor) -> Cost:
        seconds = 0.0
        if sizes.is_factored(parameter, width):
            short, long = sorted(sizes.as_matrix(parameter))
            rows = min(long, max(_MOST_TRIED // short, width))
            tried = _time_compressing((rows, short), width, parameter.dtype, parameter.device)
            seconds = tried * long / rows
        return Cost(parameter.nbytes, sizes.sent_bytes(parameter, width), seconds)

    return {each: cost(each) for each in parameters}


def take_sample(gradient: torch.Tensor, total_length: int) -> torch.Tensor:
    """Return its share of a sample of the whole model."""
    values = gradient.detach().flatten()
    length = min(len(values), _SAMPLE_LENGTH * len(values) // total_length)
    return values.narrow(0, (len(values) - length) // 2, length).to("cpu", copy=True)


def lossless_share(samples: Sequence[torch.Tensor]) -> float:
    """Return what the lossless codec leaves of an all-reduce of such gradients."""
    native, plain, coded = extension.load(), 0, 0
    for kind in {each.dtype for each in samples}:
        own = torch.cat([each for each in samples if each.dtype == kind])
        # Half of the traffic is sums, which fill low bits that autocast leaves empty.
        for values in (own, own + own.roll(1) + own.roll(2)) if len(own) else ():
            plain, coded = plain + values.nbytes, coded + native.coded_bytes(values)
    return coded / plain if plain else 1


@functools.cache
def _time_compressing(
    shape: tuple[int, int], width: int, kind: torch.dtype, device: torch.device
) -> float:
    gradient = torch.ones(shape, dtype=kind, device=device)
    matrix, times = Matrix(shape, width, gradient), []
    with plainly(device):
        for _ in range(_TRIES):
            gradient.fill_(1)
            start = Moment(device)
            matrix.add_error(gradient, 1.0)
            basis = unpack(pack(matrix.sketch(gradient).sign()))
            coefficients = unpack(pack(matrix.project(gradient, basis)))
            matrix.subtract(gradient, basis, coefficients)
            matrix.keep_error(gradient, 1.0)
            matrix.keep_guess(coefficients)
            matrix.restore(gradient, basis, coefficients)
            times.append(Moment(device) - start)
    return min(times)
