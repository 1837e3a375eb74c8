"""Fits the backend into torch.distributed. All that depends on PyTorch's internals is here.

PyTorch treats the name "mpi" specially: no store, no time-out and no local synchronisation. Spelled
"cpu:mpi" it takes the same road as any other backend, so the wrappers below spell it that way on
the way in, and restore the plain name just before the group is made.

Every `import torch` imports this, so it imports what only a job needs where that is used.
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from pytorch_mpi import settings
from pytorch_mpi.torch import flight_recorder
from pytorch_mpi.torch.patches import batches, ddp, patching, replacement
from pytorch_mpi.torch.patches.groups import backends_of, is_ours
from pytorch_mpi.torch.patches.patching import Arguments, Patch, Proceed, wrap
from pytorch_mpi.torch.patches.replacement import backends_in

_ORDINARY_SPELLING = "cpu:mpi"

_new_group_options: ContextVar[tuple[timedelta, replacement.NamedBackends]] = ContextVar(
    "pytorch_mpi_new_group_options"
)
# Each group's device_id, which PyTorch is not told.
_bound_devices: WeakKeyDictionary[Any, torch.device] = WeakKeyDictionary()


class ProcessGroupMPI:
    """Stands in for PyTorch's class of this name, which is told only the ranks."""

    @staticmethod
    def create(ranks: Sequence[int]) -> object:
        from pytorch_mpi.torch import world

        defaults = dist.default_pg_timeout, replacement.NamedBackends()
        timeout, named = _new_group_options.get(defaults)
        return world.join(timeout).make_group(ranks, timeout, named)


def is_mpi_available() -> bool:
    """Check if the MPI backend is available, and can connect the processes of this job."""
    from pytorch_mpi.torch import world

    return world.is_available()


def install() -> None:
    patching.apply(_patches())
    # Registered this early, it runs after the program's own handlers, which may still communicate.
    atexit.register(_prepare_for_exit)
    if os.environ.get(settings.TIME_STEPS):
        from torch.optim import optimizer

        optimizer.register_optimizer_step_pre_hook(functools.partial(_tell_meter, "before_step"))
        optimizer.register_optimizer_step_post_hook(functools.partial(_tell_meter, "after_step"))


def _patches() -> Iterator[Patch]:
    """private_names.py lists what these rely on."""
    c10d = dist.distributed_c10d
    wrappers = {
        "init_process_group": _init_process_group,
        "_new_group_with_tag": _new_group,
        "_new_process_group_helper": _make_group,
        "_create_process_group_wrapper": _debug_wrapper,
        "split_group": _split_group,
    }
    if hasattr(c10d, "_set_pg_timeout"):  # It is deprecated.
        wrappers["_set_pg_timeout"] = _set_timeout
    if hasattr(c10d, "_shutdown_backend"):  # PyTorch 2.6 shuts down and aborts only NCCL.
        wrappers |= {"_shutdown_backend": _shut_down, "_abort_process_group": _abort}
    yield from patching.in_distributed(
        {name: wrap(getattr(c10d, name), wrapper) for name, wrapper in wrappers.items()}
        | {
            "batch_isend_irecv": batches.wrap(c10d.batch_isend_irecv),
            "is_mpi_available": is_mpi_available,
            "is_nccl_available": replacement.is_nccl_available,
        }
    )
    yield Patch(c10d, "ProcessGroupMPI", ProcessGroupMPI)
    yield from replacement.fill_in_for_nccl()
    yield from flight_recorder.patches()
    sequence_number = _asking_ours_first(dist.ProcessGroup._get_sequence_number_for_group)
    yield Patch(dist.ProcessGroup, "_get_sequence_number_for_group", sequence_number)
    yield from ddp.patches()


@patching.untraced
def _tell_meter(event: str, optimizer: object, *_: object) -> None:
    from pytorch_mpi.torch.steps import meter

    meter.tell(event, optimizer)


def _prepare_for_exit() -> None:
    """Keep the extension's threads out of an interpreter that is about to shut down."""
    if native := sys.modules.get("pytorch_mpi._C"):
        native.prepare_for_exit()


def _init_process_group(proceed: Proceed, call: Arguments) -> Any:
    from pytorch_mpi.torch import joining, nccl_agreement

    call["backend"] = replacement.default_backend(call)
    if dist.is_initialized():
        return proceed()
    if settings.gradients() == "compressed":
        from pytorch_mpi.torch.gradients import attaching

        attaching.prepare()
    if call["timeout"] is not None:
        dist.distributed_c10d._check_valid_timeout(call["timeout"])
    joining.take_parents_rank(call)
    if replacement.names_nccl(call["backend"]):
        nccl_agreement.for_default_group(call)
    carrier = replacement.translate(call["backend"])
    if "mpi" not in backends_in(carrier or call["backend"]):
        result = proceed()
        if dist.get_rank() == 0:
            replacement.announce_other(call["backend"])
        return result

    if call["timeout"] is None:
        call["timeout"] = dist.default_pg_timeout
    here, store = joining.for_default_group(call, is_replacement=bool(carrier))
    call.update(rank=here.rank, world_size=here.size, store=store, init_method=None)
    if backends_in(call["backend"]) == {"mpi"}:
        call["backend"] = _ORDINARY_SPELLING
    return proceed()


def _new_group(proceed: Proceed, call: Arguments) -> Any:
    from pytorch_mpi.torch import joining, nccl_agreement

    backend = call["backend"] or dist.get_backend()
    is_first = replacement.names_nccl(backend) and not replacement.names_nccl(dist.get_backend())
    if is_first and not call["use_local_synchronization"]:
        nccl_agreement.for_later_group()
    if call["use_local_synchronization"] and backends_in(backend) == {"mpi"}:
        call["backend"] = _ORDINARY_SPELLING
    if replacement.translate(backend):
        if call["use_local_synchronization"]:
            joining.require_all_for_the_first(call["ranks"])
        if call["timeout"] is None:
            call["timeout"] = dist.default_pg_timeout  # PyTorch would warn that it has no NCCL.
    return proceed()


def _make_group(proceed: Proceed, call: Arguments) -> Any:
    from pytorch_mpi.torch import joining, world

    name, carrier = call["backend"], replacement.translate(call["backend"])
    backends = backends_in(carrier or name)
    if "mpi" not in backends:
        return proceed()

    if not call["global_ranks_in_group"]:
        joining.require_own_job(call["group_rank"], call["group_size"], call["timeout"])
    if dist.is_initialized():
        # The default group may be another backend's. Non-members too must then start MPI.
        joining.for_later_group(call["timeout"], is_replacement=bool(carrier))
    if carrier:
        replacement.announce(name, world.join(call["timeout"]).rank)
        call["backend"] = dist.Backend(carrier)
    if backends == {"mpi"}:
        _accept_this_accelerator()
        call["backend"] = dist.Backend.MPI
    device = call["device_id"] or (dist.is_initialized() and _bound_devices.get(dist.group.WORLD))
    if "nccl" not in backends:
        # With a bound device, DeviceMesh would try to split the group in a way that only NCCL can.
        call["device_id"] = None
        if getattr(call["backend_options"], "encryption_psk", None):
            raise RuntimeError(
                "The mpi backend does not encrypt. On a network that you trust, leave out "
                "encryption_psk."
            )
        if carrier:
            call["backend_options"] = None
    token = _new_group_options.set((call["timeout"], replacement.named_backends(name)))
    try:
        group, store = proceed()
    finally:
        _new_group_options.reset(token)
    if not device and store is not None:
        group.bound_device_id = None  # From 2.16 on, NCCL binds one unasked.
    if device and store is not None and "nccl" not in backends:
        _bound_devices[group] = device
        if len(backends) > 1:
            _send_barriers_to_bound_devices()
    if carrier and store is not None:
        groups = dist.distributed_c10d._world
        groups.pg_map[group] = (name, store)
        groups.pg_backend_config[group] = str(dist.BackendConfig(name))
    return group, store


@functools.cache
def _send_barriers_to_bound_devices() -> None:
    """Gloo would get the barrier of "cpu:gloo,cuda:nccl", and not wait for the GPU's calls."""
    if torch.__version__ < "2.7.0a0":
        return  # It gets it beside NCCL too.
    original = dist.ProcessGroup.barrier

    @functools.wraps(original)
    def barrier(group: Any, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("opts")
        if options and not options.device_ids and group in _bound_devices:
            options.device = _bound_devices[group]
        return original(group, *args, **kwargs)

    dist.ProcessGroup.barrier = barrier


def _split_group(proceed: Proceed, call: Arguments) -> Any:
    """PyTorch would ask for a device_id, which the program may well have given."""
    if any(map(is_ours, backends_of(call["parent_pg"] or dist.group.WORLD))):
        raise RuntimeError("The mpi backend does not support splitting. Use dist.new_group.")
    return proceed()


def _debug_wrapper(proceed: Proceed, call: Arguments) -> Any:
    """Leave ours unwrapped: it compares the ranks' calls itself, and allows uneven shapes."""
    backend = call["wrapped_pg"]
    return backend if is_ours(backend) else proceed()


def _set_timeout(proceed: Proceed, call: Arguments) -> Any:
    """PyTorch sets it only for the backends that it knows."""
    backends = backends_of(call["group"] or dist.group.WORLD)
    for backend in filter(is_ours, backends):
        backend._set_default_timeout(call["timeout"])
    return None if backends and all(map(is_ours, backends)) else proceed()


def _shut_down(proceed: Proceed, call: Arguments) -> Any:
    for backend in filter(is_ours, backends_of(call["pg"])):
        backend._shutdown()
    return proceed()


def _abort(proceed: Proceed, call: Arguments) -> Any:
    group, groups = call["group"] or dist.group.WORLD, dist.distributed_c10d._world.pg_map
    if group not in groups or not any(map(is_ours, backends_of(group))):
        return proceed()
    for each in groups if group is dist.group.WORLD else [group]:
        for backend in filter(is_ours, backends_of(each)):
            backend.abort()
    return dist.destroy_process_group(group)


def _asking_ours_first(original: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch asks only the backends that it knows for their sequence number."""

    @functools.wraps(original)
    def wrapped(group: Any) -> Any:
        backends = backends_of(group)
        if backends and all(map(is_ours, backends)):
            return backends[0]._get_sequence_number_for_group()
        return original(group)

    return wrapped


def _accept_this_accelerator() -> None:
    devices = dist.Backend.backend_capability["mpi"]
    accelerator = torch._C._get_accelerator().type
    if accelerator not in devices:
        devices.append(accelerator)
