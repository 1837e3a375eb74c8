"""A call uses the memory that its tensors had when it was made, whatever becomes of them."""

import ctypes
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(3)

LENGTH = 1 << 20


def replace_data(tensor):
    tensor.data = torch.full_like(tensor, -1)


def free_storage(tensor):
    tensor.untyped_storage().resize_(0)


CHANGES = {
    "data": replace_data,
    "set_": lambda tensor: tensor.set_(torch.full_like(tensor, -1)),
    "empty set_": lambda tensor: tensor.set_(),
    "shrink": lambda tensor: tensor.resize_(5),
    "transpose": lambda tensor: tensor.t_(),
}
# These free the memory, so no view of it can be kept.
REALLOCATIONS = {
    "grow": lambda tensor: tensor.resize_(2 * LENGTH).fill_(-1),
    "free": free_storage,
    "share": lambda tensor: tensor.share_memory_().fill_(-1),
}


def values(rank):
    return (torch.arange(LENGTH, dtype=torch.int32) + rank).view(2, -1)


def start(call, tensor, group):
    rank = dist.get_rank()
    if call == "all_reduce":
        return dist.all_reduce(tensor, group=group, async_op=True)
    if call == "broadcast":
        return dist.broadcast(tensor, 0, group, async_op=True)
    if rank < 2:
        operation = dist.isend if (call == "send") == (rank == 0) else dist.irecv
        return operation(tensor, 1 - rank, group)
    return None


@pytest.mark.parametrize("change", [*CHANGES, *REALLOCATIONS])
@pytest.mark.parametrize("call", ["send", "recv", "all_reduce", "broadcast"])
def test_a_call_keeps_to_the_memory_that_it_was_given(call, change):
    rank, group = dist.get_rank(), dist.new_group()
    tensor = values(rank)
    original = tensor.detach()
    if rank == 0:
        # The call is queued behind this one, which the other ranks have not made yet.
        dist.barrier(group, async_op=True)
        work = start(call, tensor, group)
        (CHANGES | REALLOCATIONS)[change](tensor)
        reusing = [torch.full([LENGTH], -1, dtype=torch.int32) for _ in range(2)]
    dist.barrier()
    if rank != 0:
        dist.barrier(group)
        work = start(call, tensor, group)
    if work:
        work.wait()
        total = values(0) + values(1) + values(2)
        expected = {"recv": values(1), "all_reduce": total}.get(call, values(0))
        if rank != 0 or change in CHANGES:
            assert torch.equal(original, expected)
    if rank == 0:
        bystanders = [*reusing, tensor] if change in ("data", "set_", "grow", "share") else reusing
        assert all(each.eq(-1).all() for each in bystanders)
    dist.destroy_process_group(group)


def test_memory_that_was_freed_during_a_call_is_returned_after_it():
    def resident():
        ctypes.CDLL(None).malloc_trim(0)  # A block that came from the heap would stay there.
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    rank, tensor = dist.get_rank(), torch.ones(40 << 20, dtype=torch.uint8)
    if rank == 0:
        work = dist.isend(tensor, 1)
        free_storage(tensor)
        before = resident()
    dist.barrier()
    if rank == 1:
        dist.recv(tensor.zero_(), 0)
        assert tensor.all()
    if rank == 0:
        work.wait()
        assert "libasan" in os.environ.get("LD_PRELOAD", "") or before - resident() > 30 << 20


def test_a_sparse_all_reduce_adds_up_what_the_tensors_held_at_the_call():
    rank, group, tensor = dist.get_rank(), dist.new_group(), torch.eye(2).to_sparse()
    if rank == 0:
        dist.barrier(group, async_op=True)
        work = dist.all_reduce(tensor, group=group, async_op=True)
        tensor.zero_()
    dist.barrier()
    if rank != 0:
        dist.barrier(group)
        work = dist.all_reduce(tensor, group=group, async_op=True)
    work.wait()
    assert tensor.to_dense().tolist() == [[3, 0], [0, 3]]
