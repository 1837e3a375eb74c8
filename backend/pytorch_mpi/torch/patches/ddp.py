"""Meets each DistributedDataParallel model at its first forward pass, and as it gets a hook."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from pytorch_mpi import settings
from pytorch_mpi.torch.patches.groups import backends_of, is_ours
from pytorch_mpi.torch.patches.patching import Arguments, Patch, Proceed, untraced, wrap

# Those that have run.
models: WeakSet[Any] = WeakSet()
# By model. A program may freeze some of them for a while, also for its first forward pass.
_dense_parameters: WeakKeyDictionary[Any, list[torch.Tensor]] = WeakKeyDictionary()


def patches() -> Iterator[Patch]:
    ddp = torch.nn.parallel.DistributedDataParallel
    yield Patch(ddp, "register_comm_hook", wrap(ddp.register_comm_hook, _register_comm_hook))
    yield Patch(ddp, "_lazy_init", untraced(wrap(ddp._lazy_init, _start)))
    yield Patch(ddp, "_ddp_init_helper", wrap(ddp._ddp_init_helper, _make_reducer))


def _register_comm_hook(proceed: Proceed, call: Arguments) -> Any:
    if any(map(is_ours, backends_of(call["self"].process_group))):
        from pytorch_mpi.torch.patches import ddp_hooks

        call["hook"] = ddp_hooks.adapt(call["hook"], call["state"])
    return proceed()


def _start(proceed: Proceed, call: Arguments) -> None:
    proceed()
    model = call["self"]
    models.add(model)
    dense = _dense_parameters.pop(model, [])
    if settings.gradients() == "compressed":
        from pytorch_mpi.torch.gradients import attaching

        device = torch.device(model.device_type)
        attaching.attach(model, dense, is_ours(model.process_group._get_backend(device)))


def _make_reducer(proceed: Proceed, call: Arguments) -> None:
    proceed()
    model, kinds = (
        call["self"],
        zip(call["parameters"], call["expect_sparse_gradient"], strict=True),
    )
    _dense_parameters[model] = [each for each, is_sparse in kinds if not is_sparse]
    if settings.gradients() == "compressed":
        model._lazy_init_ran = False  # A copy of a model has a new reducer, without the hook.
