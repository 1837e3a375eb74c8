"""Meets each DistributedDataParallel model at its first forward pass, and as it gets a hook."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch

from pytorch_mpi import settings
from pytorch_mpi.torch.patches.groups import backends_of, is_ours
from pytorch_mpi.torch.patches.patching import Arguments, Patch, Proceed, untraced, wrap

# Those that have run.
models: WeakSet[Any] = WeakSet()


def patches() -> Iterator[Patch]:
    ddp = torch.nn.parallel.DistributedDataParallel
    yield Patch(ddp, "register_comm_hook", wrap(ddp.register_comm_hook, _register_comm_hook))
    yield Patch(ddp, "_lazy_init", untraced(wrap(ddp._lazy_init, _start)))
    yield Patch(ddp, "__setstate__", wrap(ddp.__setstate__, _unpickle))


def _register_comm_hook(proceed: Proceed, call: Arguments) -> Any:
    if any(map(is_ours, backends_of(call["self"].process_group))):
        from pytorch_mpi.torch.patches import ddp_hooks

        call["hook"] = ddp_hooks.adapt(call["hook"], call["state"])
    return proceed()


def _start(proceed: Proceed, call: Arguments) -> None:
    proceed()
    model = call["self"]
    models.add(model)
    if settings.gradients() == "compressed":
        from pytorch_mpi.torch.gradients import attaching

        device = torch.device(model.device_type)
        attaching.attach(model, is_ours(model.process_group._get_backend(device)))


def _unpickle(proceed: Proceed, call: Arguments) -> None:
    """A copy has a new reducer, without the hook."""
    proceed()
    if settings.gradients() == "compressed":
        call["self"]._lazy_init_ran = False
