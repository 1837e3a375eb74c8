"""Fits the backend into torch.distributed. All that depends on PyTorch's internals is here.

PyTorch treats the name "mpi" specially: no store, no time-out and no local synchronisation. Spelled
"cpu:mpi" it takes the same road as any other backend, so the wrappers below spell it that way on
the way in, and restore the plain name just before the group is made.

Every `import torch` imports this, so it imports what only a job needs where that is used.
"""

import atexit
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from pytorch_mpi import batches, flight_recorder, replacement

_ORDINARY_SPELLING = "cpu:mpi"
_MODULES_WITH_COPIES = (
    "torch.distributed",
    "torch.distributed.distributed_c10d",
    "torch.distributed.device_mesh",
)

# A call's arguments by name, with defaults filled in.
Arguments = dict[str, Any]
Original = Callable[..., Any]

_new_group_options: ContextVar[tuple[timedelta, replacement.NamedBackends]] = ContextVar(
    "pytorch_mpi_new_group_options"
)
# Each group's device_id, which PyTorch is not told.
_bound_devices: WeakKeyDictionary[Any, torch.device] = WeakKeyDictionary()


class ProcessGroupMPI:
    """Stands in for PyTorch's class of this name, which is told only the ranks."""

    @staticmethod
    def create(ranks: Sequence[int]) -> object:
        from pytorch_mpi import world

        defaults = dist.default_pg_timeout, replacement.NamedBackends()
        timeout, named = _new_group_options.get(defaults)
        return world.join(timeout).make_group(ranks, timeout, named)


def is_mpi_available() -> bool:
    """Check if the MPI backend is available, and can connect the processes of this job."""
    from pytorch_mpi import world

    return world.is_available()


def install() -> None:
    if not dist.is_available() or dist.is_mpi_available is is_mpi_available:
        return
    c10d = dist.distributed_c10d
    # Collected first, so that a PyTorch that lacks one of them is left as it was.
    replacements = {
        "init_process_group": _wrap(c10d.init_process_group, _init_process_group),
        "_new_group_with_tag": _wrap(c10d._new_group_with_tag, _new_group),
        "_new_process_group_helper": _wrap(c10d._new_process_group_helper, _make_group),
        "_create_process_group_wrapper": _wrap(c10d._create_process_group_wrapper, _debug_wrapper),
        "split_group": _wrap(c10d.split_group, _split_group),
        "_set_pg_timeout": _wrap(c10d._set_pg_timeout, _set_timeout),
        "batch_isend_irecv": batches.wrap(c10d.batch_isend_irecv),
        "is_mpi_available": is_mpi_available,
        "is_nccl_available": replacement.is_nccl_available,
    }
    if hasattr(c10d, "_shutdown_backend"):  # PyTorch 2.6 shuts down and aborts only NCCL.
        replacements["_shutdown_backend"] = _wrap(c10d._shutdown_backend, _shut_down)
        replacements["_abort_process_group"] = _wrap(c10d._abort_process_group, _abort)
    replacement.fill_in_for_nccl()
    flight_recorder.install()
    dist.ProcessGroup._get_sequence_number_for_group = _asking_ours_first(
        dist.ProcessGroup._get_sequence_number_for_group
    )
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._check_comm_hook = _wrap(ddp._check_comm_hook, _check_comm_hook)
    for module in filter(None, map(sys.modules.get, _MODULES_WITH_COPIES)):
        for name, function in replacements.items():
            if name in vars(module):
                setattr(module, name, function)
    c10d.ProcessGroupMPI = ProcessGroupMPI
    # Registered this early, it runs after the program's own handlers, which may still communicate.
    atexit.register(_prepare_for_exit)


def _prepare_for_exit() -> None:
    if world := sys.modules.get("pytorch_mpi.world"):
        world.prepare_for_exit()


def _wrap(original: Original, wrapper: Callable[[Original, Arguments], Any]) -> Original:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(original, bound.arguments)

    return wrapped


def _backends_in(spelling: object) -> set[str]:
    """Return {"gloo", "mpi"} for "cpu:gloo,cuda:mpi"."""
    return {part.rpartition(":")[2] for part in str(spelling).lower().split(",")}


def _init_process_group(original: Original, call: Arguments) -> Any:
    from pytorch_mpi import joining, launcher_detection

    says_nothing = (
        not (call["backend"] or call["init_method"] or call["store"]) and call["rank"] < 0
    )
    if says_nothing and launcher_detection.only_mpi_can_connect():
        call["backend"] = "mpi"  # PyTorch's own choice would fail for want of RANK.
    if dist.is_initialized():
        return original(**call)
    carrier = replacement.translate(call["backend"])
    if "mpi" not in _backends_in(carrier or call["backend"]):
        result = original(**call)
        if dist.get_rank() == 0:
            replacement.announce_other(call["backend"])
        return result

    if call["timeout"] is None:
        call["timeout"] = dist.default_pg_timeout
    dist.distributed_c10d._check_valid_timeout(call["timeout"])
    here, store = joining.for_default_group(call, is_replacement=bool(carrier))
    call.update(rank=here.rank, world_size=here.size, store=store, init_method=None)
    if _backends_in(call["backend"]) == {"mpi"}:
        call["backend"] = _ORDINARY_SPELLING
    return original(**call)


def _new_group(original: Original, call: Arguments) -> Any:
    from pytorch_mpi import joining

    backend = call["backend"] or dist.get_backend()
    if call["use_local_synchronization"] and _backends_in(backend) == {"mpi"}:
        call["backend"] = _ORDINARY_SPELLING
    if replacement.translate(backend):
        if call["use_local_synchronization"]:
            joining.require_all_for_the_first(call["ranks"])
        if call["timeout"] is None:
            call["timeout"] = dist.default_pg_timeout  # PyTorch would warn that it has no NCCL.
    return original(**call)


def _make_group(original: Original, call: Arguments) -> Any:
    from pytorch_mpi import joining, world

    name, carrier = call["backend"], replacement.translate(call["backend"])
    backends = _backends_in(carrier or name)
    if "mpi" not in backends:
        return original(**call)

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
        if carrier:
            call["backend_options"] = None
    token = _new_group_options.set((call["timeout"], replacement.named_backends(name)))
    try:
        group, store = original(**call)
    finally:
        _new_group_options.reset(token)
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


def _split_group(original: Original, call: Arguments) -> Any:
    """PyTorch would ask for a device_id, which the program may well have given."""
    if any(map(_is_ours, _backends_of(call["parent_pg"] or dist.group.WORLD))):
        raise RuntimeError("The mpi backend does not support splitting. Use dist.new_group.")
    return original(**call)


def _debug_wrapper(original: Original, call: Arguments) -> Any:
    """Leave ours unwrapped: it compares the ranks' calls itself, and allows uneven shapes."""
    backend = call["wrapped_pg"]
    return backend if _is_ours(backend) else original(**call)


def _is_ours(backend: object) -> bool:
    return type(backend).__module__ == "pytorch_mpi._C"


def _backends_of(group: Any) -> list[Any]:
    is_group = isinstance(group, dist.ProcessGroup)
    return [group._get_backend(device) for device in group._device_types] if is_group else []


def _set_timeout(original: Original, call: Arguments) -> Any:
    """PyTorch sets it only for the backends that it knows."""
    backends = _backends_of(call["group"] or dist.group.WORLD)
    for backend in filter(_is_ours, backends):
        backend._set_default_timeout(call["timeout"])
    return None if backends and all(map(_is_ours, backends)) else original(**call)


def _shut_down(original: Original, call: Arguments) -> Any:
    for backend in filter(_is_ours, _backends_of(call["pg"])):
        backend._shutdown()
    return original(**call)


def _abort(original: Original, call: Arguments) -> Any:
    group, groups = call["group"] or dist.group.WORLD, dist.distributed_c10d._world.pg_map
    if group not in groups or not any(map(_is_ours, _backends_of(group))):
        return original(**call)
    for each in groups if group is dist.group.WORLD else [group]:
        for backend in filter(_is_ours, _backends_of(each)):
            backend.abort()
    return dist.destroy_process_group(group)


def _asking_ours_first(original: Original) -> Original:
    """PyTorch asks only the backends that it knows for their sequence number."""

    @functools.wraps(original)
    def wrapped(group: Any) -> Any:
        backends = _backends_of(group)
        if backends and all(map(_is_ours, backends)):
            return backends[0]._get_sequence_number_for_group()
        return original(group)

    return wrapped


def _check_comm_hook(original: Original, call: Arguments) -> Any:
    if not any(map(_is_ours, _backends_of(call["self"].process_group))):
        return original(**call)
    from pytorch_mpi import quantization_hooks

    quantization_hooks.adapt()
    # PyTorch knows its bfloat16 hooks by name, and refuses them wherever NCCL is missing.
    hook = call["hook"]
    if getattr(hook, "__name__", "").startswith("bf16_compress"):
        call["hook"] = functools.update_wrapper(functools.partial(hook), hook)
        call["hook"].__name__ = "hook"
    return original(**call)


def _accept_this_accelerator() -> None:
    devices = dist.Backend.backend_capability["mpi"]
    accelerator = torch._C._get_accelerator().type
    if accelerator not in devices:
        devices.append(accelerator)
