"""What the backend relies on in PyTorch that a later release may change without notice."""

import functools
import inspect
from types import CodeType
from typing import Any

import torch

_C10D = "distributed.distributed_c10d"
_DDP = "nn.parallel.DistributedDataParallel"
# Each attribute of `torch`, with the parameters that our wrappers take by name.
_NEEDED = {
    f"{_C10D}._check_valid_timeout": "",
    f"{_C10D}._create_process_group_wrapper": "wrapped_pg",
    f"{_C10D}._get_default_store": "",
    f"{_C10D}._new_group_with_tag": "ranks timeout backend use_local_synchronization",
    f"{_C10D}._new_process_group_helper": (
        "group_size group_rank global_ranks_in_group backend backend_options timeout device_id"
    ),
    f"{_C10D}._world.pg_backend_config": "",
    f"{_C10D}._world.pg_coalesce_state": "",
    f"{_C10D}._world.pg_map": "",
    f"{_C10D}.split_group": "parent_pg",
    "distributed.Backend.backend_capability": "",
    "distributed.ProcessGroup._device_types": "",
    "distributed.ProcessGroup._end_coalescing": "",
    "distributed.ProcessGroup._get_backend": "",
    "distributed.ProcessGroup._get_sequence_number_for_group": "",
    "distributed._register_comm_hook": "",
    f"{_DDP}._ddp_init_helper": "self parameters expect_sparse_gradient",
    f"{_DDP}._lazy_init": "self",
    f"{_DDP}._match_all_reduce_for_bwd_pass": "",
    f"{_DDP}.register_comm_hook": "self state hook",
    "_C._current_graph_task_id": "",
    "_C._distributed_c10d.Backend.Options": "",
    "_C._get_accelerator": "",
    "_C.Future.add_done_callback": "",
    "_C.Future.then": "",
    "_C.Future.wait": "",
    "_disable_dynamo": "",
}
# These are wrapped only where they exist.
_OPTIONAL = {f"{_C10D}._set_pg_timeout": "timeout group"}
# One of these must make its MPI group with the class whose place we take.
_MAKERS = (f"{_C10D}._new_process_group_helper", f"{_C10D}._create_mpi_process_group")


def find_missing() -> str | None:
    """Name the first that this PyTorch lacks."""
    for path, parameters in (_NEEDED | _OPTIONAL).items():
        if _find(path) is None:
            if path in _NEEDED:
                return f"torch.{path}"
        elif parameters:
            # inspect.signature would add a millisecond to every `import torch`.
            code = _code(path)
            present = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
            if missing := [name for name in parameters.split() if name not in present]:
                return f"the parameter {missing[0]} of torch.{path}"
    if not any("ProcessGroupMPI" in code.co_names for code in map(_code, _MAKERS) if code):
        return f"torch.{_C10D}.ProcessGroupMPI"
    return None


def _find(path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)


def _code(path: str) -> CodeType | None:
    return getattr(inspect.unwrap(_find(path)), "__code__", None)
