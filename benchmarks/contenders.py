"""Our backend and its peers, all in the same processes so that they can take turns."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from names import BUILTIN, FROM_C, GLOO, OURS

from pytorch_mpi.bench.cases import Case
from pytorch_mpi.bench.timing import Loop, loop_of


def new_groups() -> dict[str, dist.ProcessGroup]:
    groups = {OURS: dist.new_group(), GLOO: dist.new_group(backend="gloo")}
    if builtin := getattr(torch._C._distributed_c10d, "ProcessGroupMPI", None):
        # Ours has taken the name "mpi".
        if not hasattr(dist.Backend, "BUILTIN"):
            dist.Backend.register_backend("builtin", lambda *_: builtin.create([]), devices=["cpu"])
        groups[BUILTIN] = dist.new_group(backend="builtin")
    return groups


def group_with(compression: str) -> dist.ProcessGroup:
    with mock.patch.dict(os.environ, PYTORCH_MPI_COMPRESSION=compression):
        return dist.new_group()


def drain(groups: dict[str, dist.ProcessGroup]) -> None:
    """Wait until PyTorch's MPI backend has let go of its last tensor.

    In 2.6 its thread can need the GIL for that, while its destructor holds the GIL and waits for
    that thread. A barrier runs on the same thread, and has no tensor of Python's.
    """
    if BUILTIN in groups:
        dist.barrier(groups[BUILTIN])


def loops_for(
    case: Case, groups: dict[str, dist.ProcessGroup], c_library: Path | None = None
) -> dict[str, Loop]:
    """Return a loop for each contender that has this operation and type."""
    loops = {OURS: loop_of(case.call_on(groups[OURS]))}
    for name in sorted(groups.keys() - {OURS}):
        if loop := _first_supported(case, groups[name]):
            loops[name] = loop
    if c_library and case.dtype_name == "float32":
        loops[FROM_C] = functools.partial(
            ctypes.CDLL(str(c_library))[case.operation],
            ctypes.c_void_p(case.input.data_ptr()),
            ctypes.c_void_p(case.output.data_ptr()),
            min(case.input.numel(), case.output.numel()),
        )
    return loops


def require_right(case: Case, loops: dict[str, Loop]) -> None:
    for name, loop in loops.items():
        if not case.is_right(functools.partial(loop, 1)):
            raise SystemExit(f"{name} gave a wrong {case.operation} of {case.bytes} bytes.")


@functools.cache
def _mention(refusal: str, operation: str) -> None:
    if dist.get_rank() == 0:
        instead = "It gathers into a list." if operation == "all_gather" else "It is left out."
        print(f"A peer refused {operation} ({refusal}). {instead}", file=sys.stderr)


def _first_supported(case: Case, group: dist.ProcessGroup) -> Loop | None:
    """Older backends gather only into a list, and lack some operations and types altogether."""
    calls = [case.call_on(group)]
    if case.operation == "all_gather":
        parts = list(case.output.chunk(group.size()))
        calls.append(functools.partial(dist.all_gather, parts, case.input, group))
    for call in calls:
        try:
            call()
        except (RuntimeError, IndexError) as error:
            # PyTorch's MPI backend reports a type that it lacks as a failed look-up.
            if not any(words in str(error) for words in ("support", "map::at")):
                raise
            _mention(str(error).splitlines()[0], case.operation)
        else:
            return loop_of(call)
    return None
