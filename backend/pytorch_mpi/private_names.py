"""What the backend relies on in PyTorch that a later release may change without notice."""

import functools
import inspect

import torch

_C10D = "distributed.distributed_c10d"
# Each attribute of `torch`, with the parameters that our wrappers take by name.
_NEEDED = {
    f"{_C10D}._check_valid_timeout": "",
    f"{_C10D}._create_process_group_wrapper": "wrapped_pg",
    f"{_C10D}._get_default_store": "",
    f"{_C10D}._new_group_with_tag": "ranks timeout backend use_local_synchronization",
    f"{_C10D}._new_process_group_helper": (
        "group_size group_rank global_ranks_in_group backend backend_options timeout device_id"
    ),
    f"{_C10D}._set_pg_timeout": "timeout group",
    f"{_C10D}._world.pg_backend_config": "",
    f"{_C10D}._world.pg_coalesce_state": "",
    f"{_C10D}._world.pg_map": "",
    f"{_C10D}.split_group": "parent_pg",
    "distributed.Backend.backend_capability": "",
    "distributed.ProcessGroup._device_types": "",
    "distributed.ProcessGroup._end_coalescing": "",
    "distributed.ProcessGroup._get_backend": "",
    "distributed.ProcessGroup._get_sequence_number_for_group": "",
    "nn.parallel.DistributedDataParallel._check_comm_hook": "self hook",
    "_C._distributed_c10d.Backend.Options": "",
    "_C._get_accelerator": "",
    "_C.Future.add_done_callback": "",
    "_C.Future.then": "",
    "_C.Future.wait": "",
}


def find_missing() -> str | None:
    """Name the first that this PyTorch lacks."""
    for path, parameters in _NEEDED.items():
        try:
            found = functools.reduce(getattr, path.split("."), torch)
        except AttributeError:
            return f"torch.{path}"
        # inspect.signature would add a millisecond to every `import torch`.
        code = getattr(inspect.unwrap(found), "__code__", None) if parameters else None
        present = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        for name in parameters.split():
            if name not in present:
                return f"the parameter {name} of torch.{path}"
    return None
