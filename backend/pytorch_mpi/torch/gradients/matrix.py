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
        # Both as of the last step, in a program that has been seen to discard gradients.
        self._committed: tuple[torch.Tensor, torch.Tensor | float] | None = None
        # Whether the error is of gradients that no step has applied yet.
        self.is_pending = False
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
        factors = self._in_order(sent, basis)
        if gradient.dtype == torch.float32:
            gradient.addmm_(*factors, alpha=-1)
        else:  # A coefficient can overflow float16 where no gradient does.
            gradient.sub_(torch.mm(*factors))

    def keep_error(self, rest: torch.Tensor, scale: torch.Tensor | float) -> None:
        torch.nan_to_num(rest, 0, 0, 0, out=self._error)
        self._scale, self.is_pending = scale, True

    def commit(self) -> None:
        """An optimizer has applied the gradients that have left this error."""
        if self._committed and self.is_pending:
            self._committed = self._committed[0].copy_(self._error), self._scale
        self.is_pending = False

    def roll_back(self) -> None:
        """The program has cleared its gradients. The first time, the committed error is lost."""
        self._committed = self._committed or (torch.zeros_like(self._error), 1.0)
        error, self._scale = self._committed
        self._error.copy_(error)
        self.is_pending = False

    def keep_guess(self, coefficients: torch.Tensor) -> None:
        """Unless they are unmixed, the next sketch's rounding drowns all weaker directions."""
        guess = _mix(coefficients)
        norms = guess.square().sum(0).sqrt()
        # A column of zeros would never find a direction again.
        self._guess = torch.where(norms > 0, guess / norms, self._guess)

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
    # A row without a gradient, such as an embedding's padding, must not move.
    bases *= torch.cat(list(sketches)).any(1, keepdim=True)
    return _mix(bases)


def _mix(factor: torch.Tensor) -> torch.Tensor:
    """Spread the strongest direction over all columns, by Hartley's transform. It undoes itself."""
    width = factor.shape[1]
    index = torch.arange(width, dtype=factor.dtype, device=factor.device)
    angles = index.outer(index) * (2 * torch.pi / width)
    return factor @ ((angles.cos() + angles.sin()) / width**0.5)


def _norm(values: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, dtype=wide).float()
