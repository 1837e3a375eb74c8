"""One rank's arithmetic for one matrix: a step of power iteration, with error feedback.

The *basis* spans a few directions of the matrix's short side, and the *coefficients* give each
row of its long side in those. Their product stands for the gradient.
"""

from collections.abc import Sequence

import torch

# The carried error counts for at most so many times the gradient's norm. Otherwise one bad batch,
# which clipping would confine to its step, would steer the steps after it.
_MOST_ERROR = 4


class Matrix:
    def __init__(self, shape: tuple[int, int], width: int, like: torch.Tensor) -> None:
        self.shape = shape
        self._error = like.new_zeros(shape)
        # The loss scale under which that error was left.
        self._scale: torch.Tensor | float = 1.0
        # The same on every rank, and not from the program's own generator.
        start = torch.Generator("cpu").manual_seed(0)
        guess = torch.randn(max(shape), width, generator=start, dtype=torch.float32, device="cpu")
        self._guess = (guess / guess.norm(dim=0)).to(like.device)

    def add_error(self, gradient: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
        """Return the norm that it had. A gradient of zeros stays so, as an unused one must."""
        norm = _norm(gradient)
        weight = (_MOST_ERROR * norm / _norm(self._error)).clamp(max=scale / self._scale)
        gradient.addcmul_(self._error, weight.nan_to_num(0))
        return norm

    def sketch(self, gradient: torch.Tensor) -> torch.Tensor:
        """The ranks' mean of this spans the basis."""
        return (self._guess.T @ self._upright(gradient.float())).T

    def project(self, gradient: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
        return self._upright(gradient.float()) @ basis

    def subtract(self, gradient: torch.Tensor, basis: torch.Tensor, sent: torch.Tensor) -> None:
        factors = (each.to(gradient.dtype) for each in self._in_order(sent, basis))
        gradient.addmm_(*factors, alpha=-1)

    def keep_error(self, rest: torch.Tensor, scale: torch.Tensor | float) -> None:
        self._error.copy_(rest)
        self._scale = scale

    def keep_guess(self, coefficients: torch.Tensor) -> None:
        """A column of zeros would never find a direction again."""
        norms = coefficients.square().sum(0).sqrt()
        self._guess = torch.where(norms > 0, coefficients / norms, self._guess)

    def restore(self, gradient: torch.Tensor, basis: torch.Tensor, mean: torch.Tensor) -> None:
        if gradient.dtype == torch.float32:
            torch.mm(*self._in_order(mean, basis), out=gradient)
        else:
            gradient.copy_(torch.mm(*self._in_order(mean, basis)))

    def _upright(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix if self.shape[0] >= self.shape[1] else matrix.T

    def _in_order(
        self, coefficients: torch.Tensor, basis: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        is_upright = self.shape[0] >= self.shape[1]
        return (coefficients, basis.T) if is_upright else (basis, coefficients.T)


def find_bases(sketches: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return them one below the other. A sketch with a NaN gives a basis of NaNs."""
    bases = torch.cat([torch.linalg.qr(each).Q + 0 * each.sum() for each in sketches])
    # Hartley's transform spreads the strongest direction over all columns, for finer rounding.
    width = bases.shape[1]
    index = torch.arange(width, dtype=bases.dtype, device=bases.device)
    angles = index.outer(index) * (2 * torch.pi / width)
    return bases @ ((angles.cos() + angles.sin()) / width**0.5)


def _norm(values: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, dtype=wide).float()
