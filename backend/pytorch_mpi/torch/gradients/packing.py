"""A factor on the wire: each row is 4-bit integers in pairs, and then a byte for their step.

A step is a power of two, or one and a half times that. The product of two such factors has no
rounding, in float32 or TF32 and in any order of summing, so unlike boards get the same bits.
"""

import torch

_LARGEST = 7
# A step's byte is its float32's exponent and first bit of fraction.
_DROPPED_BITS = 22
# It stands for 2^-60, whose square is still a normal number.
_SMALLEST_STEP = 2 * (127 - 60)
# A row with this step is all NaN.
_NOT_FINITE = 255


def row_bytes(width: int) -> int:
    return width // 2 + 1


def pack(rows: torch.Tensor) -> torch.Tensor:
    """The rows are float32, and of an even length."""
    least = rows.abs().amax(1, keepdim=True).nan_to_num_(torch.inf) / (_LARGEST + 0.5)
    step = ((least.view(torch.int32) >> _DROPPED_BITS) + (1 - _SMALLEST_STEP)).clamp_(
        0, _NOT_FINITE
    )
    codes = (rows / _steps(step)).round_().clamp_(-_LARGEST, _LARGEST).add_(8)
    low, high = codes.chunk(2, 1)
    return torch.cat([low.add(high, alpha=16).to(torch.uint8), step.to(torch.uint8)], 1)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    pairs, step = packed[..., :-1], packed[..., -1:]
    codes = torch.cat([pairs & 15, pairs >> 4], -1).float()
    return codes.sub_(8).mul_(_steps(step.int()))


def _steps(step: torch.Tensor) -> torch.Tensor:
    """A GPU's pow and exp2 need not be exact."""
    steps = ((step + _SMALLEST_STEP) << _DROPPED_BITS).view(torch.float32)
    return steps.masked_fill_(step == _NOT_FINITE, torch.nan)
