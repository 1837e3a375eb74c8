"""Takes back the error of gradients that the program clears without a step, as a GAN does."""

import functools
import weakref
from collections.abc import Iterable, Mapping

import torch

from pytorch_mpi.torch.gradients.matrix import Matrix

_watched: weakref.WeakSet[Matrix] = weakref.WeakSet()


def notice_step(
    parameters: Iterable[torch.Tensor], matrices: Mapping[torch.Tensor, Matrix]
) -> None:
    """Only what an optimizer is seen to own is watched, since a program may step without one."""
    for parameter in parameters:
        if matrix := matrices.get(parameter):
            matrix.commit()
            if matrix not in _watched and parameter.requires_grad:
                _watched.add(matrix)
                hook = functools.partial(_before_gradient, parameter, weakref.ref(matrix))
                weakref.finalize(matrix, parameter.register_hook(hook).remove)


def _before_gradient(parameter: torch.Tensor, watched: weakref.ref[Matrix], _: object) -> None:
    if torch.compiler.is_compiling() or not (matrix := watched()) or not matrix.is_pending:
        return
    # Only a second exchange within one step gets here, and makes the host wait for the GPU.
    if parameter.grad is None or not parameter.grad.any():
        matrix.roll_back()
