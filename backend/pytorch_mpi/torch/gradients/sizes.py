"""Which gradients travel as two thin factors, and how thin. All ranks must decide alike."""

import math
from collections.abc import Sequence

import torch

from pytorch_mpi.torch.gradients.packing import row_bytes

_MOST_WIDTH, _LEAST_WIDTH = 48, 8
# A narrow model gets thinner factors, until it sends so many times fewer bytes.
_LEAST_RATIO = 22
# Its matrices do not shrink further than this to make up for tensors that travel whole.
_MOST_RATIO_OF_MATRICES = 64


def as_matrix(parameter: torch.Tensor) -> tuple[int, int]:
    """Return the squarest matrix that its memory can be read as."""
    order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    lengths = [parameter.shape[dimension] for dimension in order]
    splits = range(len(lengths) + 1)
    return min(((math.prod(lengths[:at]), math.prod(lengths[at:])) for at in splits), key=sum)


def is_factored(parameter: torch.Tensor, width: int) -> bool:
    is_wide = parameter.is_floating_point() and min(as_matrix(parameter)) >= width
    return is_wide and 2 * _factor_bytes(parameter, width) <= parameter.nbytes


def sent_bytes(parameter: torch.Tensor, width: int) -> int:
    return _factor_bytes(parameter, width) if is_factored(parameter, width) else parameter.nbytes


def choose_width(parameters: Sequence[torch.Tensor]) -> int:
    """Return the factors' columns, which is the rank of the approximation."""
    matrices = [each for each in parameters if is_factored(each, _LEAST_WIDTH)]
    whole, shrinking = (sum(each.nbytes for each in some) for some in (parameters, matrices))
    room = max(whole / _LEAST_RATIO - (whole - shrinking), shrinking / _MOST_RATIO_OF_MATRICES)
    widths = range(_MOST_WIDTH, _LEAST_WIDTH, -2)
    fitting = (w for w in widths if sum(sent_bytes(each, w) for each in matrices) <= room)
    return next(fitting, _LEAST_WIDTH)


def _factor_bytes(parameter: torch.Tensor, width: int) -> int:
    return sum(as_matrix(parameter)) * row_bytes(width)
