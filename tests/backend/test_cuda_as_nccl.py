"""What a program for NCCL takes for granted of calls on a GPU that it has not waited for."""

import contextlib
import os
import time
from datetime import timedelta
from unittest import mock

import cuda_jobs
import pytest
import torch
import torch.distributed as dist
from cuda_jobs import MIB, full, holds, in_each_mode, on_ranks, warm_up
from paths import group_named

pytestmark = cuda_jobs.marks
host_waits = on_ranks(2, "host")


@contextlib.contextmanager
def after_rank_0():
    """Rank 1 enters only a while after rank 0 has left, so what rank 0 calls must not wait."""
    if dist.get_rank() == 1:
        dist.recv(torch.zeros(1), 0, tag=9)
        time.sleep(0.1)
    yield
    if dist.get_rank() == 0:
        dist.send(torch.zeros(1), 1, tag=9)


@in_each_mode(2)
@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_synchronizing_finishes_a_call_that_has_returned_at_once(wait, module):
    warm_up()
    tensor = full(MIB, dist.get_rank() + 1)
    with after_rank_0():
        dist.all_reduce(tensor, async_op=True)
    getattr(torch, module).synchronize()
    assert holds(tensor, 3)


@in_each_mode(2)
@pytest.mark.parametrize("by", ["handle", "batch"])
def test_synchronizing_finishes_a_receive_under_nccl(wait, by):
    rank, group = dist.get_rank(), group_named("nccl")
    tensor, operation = full(MIB, rank), dist.isend if rank else dist.irecv
    with after_rank_0():
        if by == "batch":
            works = dist.batch_isend_irecv([dist.P2POp(operation, tensor, 1 - rank, group)])
        else:
            works = [operation(tensor, 1 - rank, group)]
    torch.cuda.synchronize()
    assert holds(tensor, 1)
    [work] = works
    assert work.wait()


@in_each_mode(2)
def test_a_limit_holds_for_the_handle_of_a_batch(wait):
    rank, group, tensor = dist.get_rank(), group_named("nccl"), full(5, dist.get_rank())
    with after_rank_0():
        operation = dist.P2POp(dist.isend if rank else dist.irecv, tensor, 1 - rank, group)
        [work] = dist.batch_isend_irecv([operation])
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="still under way"):
                work.wait(timedelta(milliseconds=20))
    work.wait()
    assert holds(tensor, 1)


@in_each_mode(2)
def test_a_receive_may_stay_posted_across_a_synchronization_under_mpi(wait):
    rank, received = dist.get_rank(), full(MIB, -1)
    work = dist.irecv(received, 1 - rank)
    torch.cuda.synchronize()
    dist.send(full(MIB, rank), 1 - rank)
    work.wait()
    assert holds(received, 1 - rank)


@host_waits
def test_a_callback_that_synchronizes_does_not_run_the_calls_behind_it():
    """PowerSGD's hook does so. The program's own synchronisation waits for the callback too."""
    tensors = [full(4, 10**power) for power in range(3)]

    def callback(_):
        torch.cuda.synchronize()
        time.sleep(0.05)
        dist.all_reduce(tensors[1])

    with after_rank_0():
        first = dist.all_reduce(tensors[0], async_op=True)
        if dist.get_rank() == 1:
            first.wait()
        first.get_future().then(callback)
        dist.all_reduce(tensors[2], async_op=True)
    torch.cuda.synchronize()
    assert [tensor.cpu()[0].item() for tensor in tensors] == [2, 20, 200]


@host_waits
def test_synchronizing_raises_once_for_a_call_that_has_failed():
    group = dist.new_group()
    dist.all_reduce(full(4 + dist.get_rank(), 1), group=group, async_op=True)
    with pytest.raises(dist.DistBackendError, match="the ranks' calls differ"):
        torch.cuda.synchronize()
    torch.cuda.synchronize()


@in_each_mode(2)
@pytest.mark.parametrize("call", ["all_reduce", "send", "recv"])
def test_a_call_keeps_to_the_gpu_memory_that_it_was_given(wait, call):
    warm_up()
    rank = dist.get_rank()
    tensor, other = full(MIB, rank + 1), full(MIB, -1)
    original = tensor.detach()
    with after_rank_0():
        if call == "all_reduce":
            work = dist.all_reduce(tensor, async_op=True)
        else:
            work = (dist.isend if (call == "send") == (rank == 0) else dist.irecv)(tensor, 1 - rank)
        tensor.data = other
    work.wait()
    assert holds(original, {"all_reduce": 3, "send": 1, "recv": 2}[call])
    assert holds(other, -1)


@host_waits
def test_gpu_memory_cannot_be_freed_until_its_call_has_ended():
    tensor = full(MIB, 1)
    with after_rank_0():
        work = dist.all_reduce(tensor, async_op=True)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.untyped_storage().resize_(0)
    work.wait()
    assert holds(tensor, 2)
    assert tensor.untyped_storage().resize_(0).nbytes() == 0


@in_each_mode(2)
def test_the_future_of_an_all_gather_is_one_stacked_tensor_under_nccl(wait):
    parts, own = [full(2, -1), full(2, -1)], full(2, dist.get_rank())
    work = dist.all_gather(parts, own, group_named("nccl"), async_op=True)
    assert [each.cpu().tolist() for each in work.get_future().wait()] == [[[0, 0], [1, 1]]]


@host_waits
@pytest.mark.skipif(
    torch.__version__ < "2.7", reason="Gloo gets this barrier in PyTorch 2.6, also beside NCCL"
)
def test_with_a_device_id_the_barrier_of_a_mixed_group_waits_for_the_gpus_calls():
    with mock.patch.dict(os.environ, PYTORCH_MPI_REPLACES="nccl"):
        group = dist.new_group(backend="cpu:gloo,cuda:nccl", device_id=torch.device("cuda:0"))
    ours, tensor = group._get_backend(torch.device("cuda")), full(MIB, 1)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier(group)
    assert (ours._get_sequence_number_for_group(), work.is_completed()) == (2, True)
    assert holds(tensor, 2)
