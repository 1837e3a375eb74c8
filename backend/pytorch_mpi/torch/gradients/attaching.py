"""Gives a model our hook if it can take it, and has rank 0 say what became of its gradients."""

import functools
import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pytorch_mpi import settings
from pytorch_mpi.torch.gradients import loss_scale, sizes
from pytorch_mpi.torch.gradients.compressor import Compressor
from pytorch_mpi.torch.patches import patching
from pytorch_mpi.torch.patches.patching import Patch, untraced

_register_hook = dist._register_comm_hook
_EXACT = "gradients are not compressed, since "
# By the model's reducer.
_compressors: WeakKeyDictionary[Any, Compressor] = WeakKeyDictionary()
_said: set[str] = set()


def is_compressed(model: Any) -> bool:
    return model.reducer in _compressors


def attach(model: Any, is_on_our_backend: bool) -> None:
    if reason := _find_obstacle(model, is_on_our_backend):
        return _say(_EXACT + reason)
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    sparse = {
        each.weight for each in model.modules() if isinstance(each, embeddings) and each.sparse
    }
    dense = [each for each in model._module_parameters if each.requires_grad and each not in sparse]
    width = settings.gradient_rank() or sizes.choose_width(dense)
    matrices = [each for each in dense if sizes.is_factored(each, width)]
    if not matrices:
        return _say(f"{_EXACT}the model has no dense matrix that would shrink at rank {width}.")
    compressor = Compressor(model, matrices, width)
    # Not through the model, which would then put it into its copies and pickles.
    _register_hook(model.reducer, compressor, Compressor.reduce)
    _compressors[model.reducer] = compressor
    _patch_ddp()
    whole = sum(each.nbytes for each in dense)
    sent = sum(sizes.sent_bytes(each, width) for each in dense)
    memory = sum(each.nbytes + 4 * width * max(sizes.as_matrix(each)) for each in matrices)
    return _say(
        f"gradients are compressed {whole / sent:.1f} times, from {whole / 1e6:,.2f} MB to "
        f"{sent / 1e6:,.2f} MB, at rank {width}. That takes {memory / 1e6:,.1f} MB more memory."
    )


@functools.cache
def prepare() -> None:
    """`scaler.scale(model(x))` looks that method up before the model's first forward pass."""
    loss_scale.follow()
    _notice_other_training()


def _notice_other_training() -> None:
    """Whatever has reached an optimizer's step without a DDP model does without one."""

    @untraced
    def before_step(*_: object) -> None:
        if not _said:
            _say(
                f"{_EXACT}this program trains without DistributedDataParallel, as FSDP and "
                "DeepSpeed do. There, set PYTORCH_MPI_COMPRESSION=int8, train a LoRA adapter, or "
                "take a larger batch for each step."
            )

    register_optimizer_step_pre_hook(before_step)


def _find_obstacle(model: Any, is_on_our_backend: bool) -> str | None:
    if model.process_group.size() == 1:
        return "one rank exchanges none."
    if not is_on_our_backend:
        return (
            "another backend carries this model. Use `run --backend mpi`, or set "
            "PYTORCH_MPI_REPLACES=nccl,gloo."
        )
    if model._delay_all_reduce_all_params:
        return "all are in delay_all_reduce_named_params. Leave that out."
    if model._get_ddp_logging_data().get("comm_hook"):
        return "the model has a communication hook of its own, which stays in charge."
    if getattr(model, "skip_all_reduce_unused_params", False):
        return "the model has skip_all_reduce_unused_params. Leave that out."
    return None


@functools.cache
def _patch_ddp() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    shadow = ddp._match_all_reduce_for_bwd_pass

    def shadow_backward_pass(model: Any) -> Any:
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
