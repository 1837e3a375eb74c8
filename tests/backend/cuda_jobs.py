"""Jobs with CUDA tensors: on the GPU if there is one, and otherwise on the stand-in runtime."""

import time

import pytest
import stand_in
import torch
import torch.distributed as dist

WAITS = ["host", "stream"]
# On the stand-in, each kernel and copy then takes up to so many seconds, by a seed.
LATE = {"STAND_IN_LATENESS": 0.001}
MIB = 1 << 18  # In float32 elements.

marks = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch was built without CUDA"),
]


def variables(wait, **more):
    settings = {"PYTORCH_MPI_DEVICE_WAIT": wait, "PYTORCH_MPI_REPLACES": "auto"}
    return {**stand_in.VARIABLES, **settings, **more}


def on_ranks(count, wait, **more):
    return pytest.mark.ranks(count, **variables(wait, **more))


streams_wait = on_ranks(2, "stream")


def in_each_mode(*counts, **more):
    """Run the test's body on every rank of a job of each size and wait mode."""
    each = [(count, wait) for count in counts for wait in WAITS]
    cases = [pytest.param(w, marks=on_ranks(n, w, **more), id=f"{n}-{w}") for n, w in each]
    return pytest.mark.parametrize("wait", cases)


def stall(seconds):
    """Keep the current stream busy for at least so long. No GPU counts faster than 3 GHz."""
    torch.cuda._sleep(int(seconds * (1e9 if stand_in.is_loaded else 3e9)))


def full(length, value):
    return torch.full((length,), float(value)).cuda()


def holds(tensor, value):
    return bool(tensor.cpu().eq(value).all())


def make_late(rank, seconds=0.3):
    dist.barrier()
    if dist.get_rank() == rank:
        time.sleep(seconds)


def warm_up():
    """Pinning memory can wait for the GPU, so a group's first large call may."""
    dist.all_reduce(full(2 * MIB, 0))
    stall(0)
    dist.barrier()
