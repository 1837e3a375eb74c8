"""Follows the factor by which GradScaler has multiplied the gradients of this backward pass."""

import functools
from typing import Any

import torch
from torch.utils import _pytree

from pytorch_mpi.torch import backward_pass
from pytorch_mpi.torch.patches.patching import untraced

_current: torch.Tensor | float = 1.0


def current() -> torch.Tensor | float:
    return _current


def follow() -> None:
    original = torch.amp.GradScaler.scale

    @functools.wraps(original)
    @untraced
    def scale(scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        for loss in _pytree.tree_leaves(scaled) if scaler.is_enabled() else ():
            if getattr(loss, "requires_grad", False):
                # update() changes it in place.
                loss.register_hook(functools.partial(_enter, scaler._scale.clone()))
        return scaled

    torch.amp.GradScaler.scale = scale


def _enter(scale: torch.Tensor, _: torch.Tensor) -> None:
    global _current
    _current = scale
    backward_pass.at_its_end(_leave)


def _leave() -> None:
    global _current
    _current = 1.0
