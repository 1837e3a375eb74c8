"""Gives a model our hook if it can take it, and has rank 0 say what became of its gradients."""

import functools
import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pytorch_mpi import settings
from pytorch_mpi.torch.gradients import discarding, loss_scale, sizes
from pytorch_mpi.torch.gradients.compressor import Compressor
from pytorch_mpi.torch.patches import patching
from pytorch_mpi.torch.patches.patching import Patch, untraced

_register_hook = dist._register_comm_hook
_EXACT = "gradients are not compressed, since "
_FOR_LBFGS = "LBFGS works out curvature from their differences, and needs them exact."
# By the model's reducer.
_compressors: WeakKeyDictionary[Any, Compressor] = WeakKeyDictionary()
_said: set[str] = set()
_has_lbfgs = False


def is_compressed(model: Any) -> bool:
    return model.reducer in _compressors


def attach(model: Any, dense: Sequence[torch.Tensor], is_on_our_backend: bool) -> None:
    prepare()
    if reason := _find_obstacle(model, is_on_our_backend):
        return _say(_EXACT + reason)
    width = settings.gradient_rank() or sizes.choose_width(dense)
    matrices = [each for each in dense if sizes.is_factored(each, width)]
    if not matrices:
        return _say(f"{_EXACT}the model has no dense matrix that would shrink at rank {width}.")
    compressor = Compressor(model, matrices, width)
    # Not through the model, which would then put it into its copies and pickles.
    _register_hook(model.reducer, compressor, Compressor.reduce)
    _compressors[model.reducer] = compressor
    whole = sum(each.nbytes for each in dense)
    sent = sum(sizes.sent_bytes(each, width) for each in dense)
    memory = sum(each.nbytes + 4 * width * max(sizes.as_matrix(each)) for each in matrices)
    return _say(
        f"gradients are compressed {whole / sent:.1f} times, from {whole / 1e6:,.2f} MB to "
        f"{sent / 1e6:,.2f} MB, at rank {width}. That takes {memory / 1e6:,.1f} MB more memory."
    )


@functools.cache
def prepare() -> None:
    """Before any forward pass: `scaler.scale(model(x))` looks that method up first."""
    loss_scale.follow()
    register_optimizer_step_pre_hook(untraced(_before_step))
    _patch_ddp()


def _before_step(optimizer: Any, *_: object) -> None:
    global _has_lbfgs
    if isinstance(optimizer, torch.optim.LBFGS):
        _has_lbfgs = True
        while _compressors:
            _compressors.popitem()[1].give_way(None)
        _say(_EXACT + _FOR_LBFGS)
    for compressor in _compressors.values():
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        discarding.notice_step(parameters, compressor.matrices)
    if not _said:  # No DDP model has run.
        _say(
            f"{_EXACT}this program trains without DistributedDataParallel, as FSDP and "
            "DeepSpeed do. There, set PYTORCH_MPI_COMPRESSION=int8, train a LoRA adapter, or "
            "take a larger batch for each step."
        )


def _find_obstacle(model: Any, is_on_our_backend: bool) -> str | None:
    if model.process_group.size() == 1:
        return "one rank exchanges none."
    if not is_on_our_backend:
        return (
            "another backend carries this model. Use `run --backend mpi`, or set "
            "PYTORCH_MPI_REPLACES=nccl,gloo."
        )
    if _has_lbfgs:
        return _FOR_LBFGS
    if model._delay_all_reduce_all_params:
        return "all are in delay_all_reduce_named_params. Leave that out."
    if model._get_ddp_logging_data().get("comm_hook"):
        return "the model has a communication hook of its own, which stays in charge."
    if getattr(model, "skip_all_reduce_unused_params", False):
        return "the model has skip_all_reduce_unused_params. Leave that out."
    return None


def _patch_ddp() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    shadow = ddp._match_all_reduce_for_bwd_pass

    def shadow_backward_pass(model: Any) -> Any:
        if not model._lazy_init_ran:  # This rank has had no input at all.
            model._lazy_init()
        if not (compressor := _compressors.get(model.reducer)):
            return shadow(model)
        compressor.has_joined = True
        try:
            return shadow(model)
        finally:
            compressor.has_joined = False

    def register_hook(reducer: Any, state: object, hook: Any) -> Any:
        if not (compressor := _compressors.pop(reducer, None)):
            return _register_hook(reducer, state, hook)
        compressor.give_way(functools.partial(hook, state))
        return _say("gradients are no longer compressed, since the model now has its own hook.")

    patching.apply(
        [
            Patch(ddp, "_match_all_reduce_for_bwd_pass", shadow_backward_pass),
            Patch(dist, "_register_comm_hook", register_hook),
        ]
    )


def _say(text: str) -> None:
    if text not in _said and dist.is_initialized() and dist.get_rank() == 0:
        sys.stderr.write(f"pytorch-mpi: {text}\n")
    _said.add(text)
