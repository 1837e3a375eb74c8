"""Who waits for whom in a collective on CUDA tensors."""

import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import cuda_jobs
import pytest
import random_cases
import stand_in
import torch
import torch.distributed as dist
from cuda_jobs import (
    MIB,
    full,
    holds,
    in_each_mode,
    make_late,
    on_ranks,
    stall,
    streams_wait,
    warm_up,
)

from pytorch_mpi.doctor import gpu_cases

pytestmark = cuda_jobs.marks


@streams_wait
def test_a_blocking_call_behind_a_long_kernel_returns_at_once():
    warm_up()
    tensor, copy, late = full(25 * MIB, 0), full(25 * MIB, 0), full(25 * MIB, dist.get_rank() + 1)
    stall(1)
    kernels_end = torch.cuda.current_stream().record_event()
    tensor.copy_(late)
    dist.all_reduce(tensor)
    assert not kernels_end.query()
    copy.copy_(tensor)
    assert not torch.cuda.current_stream().query()
    assert holds(copy, 3)


@on_ranks(2, "host")
def test_by_default_a_blocking_call_holds_the_host():
    tensor = full(5, 1)
    stall(0.3)
    dist.all_reduce(tensor)
    assert torch.cuda.current_stream().query()


@streams_wait
def test_a_handle_and_its_future_let_the_host_go_on():
    warm_up()
    tensor, seen = full(5, 1), []
    stall(0.5)
    work = dist.all_reduce(tensor, async_op=True)
    cloned = work.get_future().then(lambda done: seen.append(True) or done.value()[0].clone())
    work.wait()
    assert seen
    assert not work.is_completed()
    with pytest.raises(dist.DistBackendError, match="still under way"):
        work.wait(timedelta(milliseconds=10))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert holds(cloned.wait(), 2)
    assert work.is_completed()


@streams_wait
def test_a_blocking_call_from_cpp_needs_no_wait():
    tensor, options = full(5, 1), dist.AllreduceOptions()
    options.asyncOp = False
    make_late(1)
    dist.group.WORLD.allreduce([tensor], options)
    assert holds(tensor, 2)


@in_each_mode(2)
@pytest.mark.parametrize("by", ["handle", "future"])
def test_one_wait_covers_coalesced_calls(wait, by):
    tensors, group, device = [full(5, 1), full(MIB, 2)], dist.group.WORLD, torch.device("cuda")
    make_late(1)
    group._start_coalescing(device)
    for tensor in tensors:
        dist.all_reduce(tensor, async_op=True)
    work = group._end_coalescing(device)
    (work if by == "handle" else work.get_future()).wait()
    assert holds(tensors[1], 4)
    assert holds(tensors[0], 2)


@in_each_mode(2)
def test_a_call_does_not_overwrite_the_pinned_memory_of_the_one_before(wait):
    tensors = [full(8 * MIB, value if dist.get_rank() == 0 else 0) for value in (1, 2)]
    make_late(1)
    for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
        work.wait()
    assert holds(tensors[0], 1)
    assert holds(tensors[1], 2)


@in_each_mode(2)
@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_a_result_is_whole_for_any_stream_that_has_waited(wait, call):
    rank, tensor = dist.get_rank(), full(2 * MIB, dist.get_rank() + 1)
    copy = torch.empty_like(tensor)
    with stand_in.copies_taking(rate=20e6):
        if call == "all_reduce":
            work = dist.all_reduce(tensor, async_op=True)
        else:
            work = dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)
        with torch.cuda.stream(torch.cuda.Stream()):
            work.wait()
            copy.copy_(tensor)
    assert holds(copy, 3 if call == "all_reduce" else 1)


@in_each_mode(2)
@pytest.mark.parametrize("freed", ["input", "output"])
def test_memory_that_is_freed_straight_after_the_call_is_not_reused_too_soon(wait, freed):
    rank, sevens = dist.get_rank(), full(2 * MIB, 7)
    tensors = {"input": full(MIB, rank + 1), "output": full(2 * MIB, 0)}
    torch.cuda.empty_cache()
    # It holds up the group's stream, and not the caller's.
    with torch.cuda.stream(torch.cuda.Stream()):
        other = full(1, 0)
        stall(0.2)
        earlier = dist.all_reduce(other, async_op=True)
    random_cases.all_gather_single(tensors["output"], tensors["input"], async_op=True)
    length = len(tensors.pop(freed))
    newcomers = [sevens[:length].clone() for _ in range(20)]
    earlier.wait()
    dist.barrier()
    torch.cuda.synchronize()
    assert all(holds(each, 7) for each in newcomers)
    if freed == "input":
        assert tensors["output"].cpu().equal(torch.tensor([1.0, 2]).repeat_interleave(MIB))


@in_each_mode(2)
def test_nothing_that_waits_for_the_whole_gpu_can_deadlock_a_call(wait):
    with stand_in.strict():
        for name, case in gpu_cases.CASES.items():
            if "during a call" in name:
                case()
        tensors = [full(40 * MIB, 1), full(5, 1)]
        for group, tensor in zip((dist.group.WORLD, dist.new_group()), tensors, strict=True):
            dist.all_reduce(tensor, group=group)
        assert all(holds(tensor, 2) for tensor in tensors)


@streams_wait
def test_no_stream_waits_for_a_thread_that_needs_the_gil():
    """An extension may hold the GIL while it waits for that stream."""
    warm_up()
    is_freeing, may_go_on, on_gpu = threading.Event(), threading.Event(), full(5, 1)
    was_released = Future()
    make_late(1)
    on_cpu = torch.ones(5)
    if dist.get_rank() == 0:
        weakref.finalize(
            on_cpu, lambda: is_freeing.set() or was_released.set_result(may_go_on.wait(10))
        )
    dist.all_reduce(on_cpu, async_op=True)
    del on_cpu
    assert dist.get_rank() == 1 or is_freeing.wait(10)
    dist.all_reduce(on_gpu)
    assert holds(on_gpu, 2)
    may_go_on.set()
    assert dist.get_rank() == 1 or was_released.result(10)


@in_each_mode(2)
def test_a_group_does_not_wait_for_another_groups_copies(wait):
    group, tensors = dist.new_group(), [full(5, 1), full(5, 1)]
    dist.all_reduce(full(5, 0), group=group)
    with torch.cuda.stream(torch.cuda.Stream()):
        stall(1)
        slow = dist.all_reduce(tensors[0], async_op=True)
    dist.all_reduce(tensors[1], group=group)
    assert holds(tensors[1], 2)
    assert not slow.is_completed()
    slow.wait()


@in_each_mode(2)
def test_a_barrier_waits_for_every_ranks_current_stream(wait):
    dist.barrier()
    started = time.monotonic()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall(0.5 if dist.get_rank() == 1 else 0)
        dist.barrier()
        assert torch.cuda.current_stream().query()
    assert time.monotonic() - started > 0.25


@in_each_mode(2)
def test_a_sparse_result_is_not_reused_while_the_caller_reads_it(wait):
    group = dist.new_group()

    def summed(value):
        entries = dist.get_rank()
        indices, values = torch.full((1, entries), 2).cuda(), full(entries, value)
        tensor = torch.sparse_coo_tensor(indices, values, (4,), is_coalesced=True)
        dist.all_reduce(tensor, group=group)
        return tensor

    first = summed(5)
    with torch.cuda.stream(reader := torch.cuda.Stream()):
        second = summed(6)
        stall(0.5)
        copy = second._values().clone()
    del second
    later = [summed(7) for _ in range(4)]
    reader.synchronize()
    assert [each.cpu().item() for each in (first._values(), copy)] == [5, 6]
    assert all(holds(each._values(), 7) for each in later)


@in_each_mode(2)
def test_a_call_during_graph_capture_is_refused_and_the_group_lives(wait):
    tensor, peer = full(5, 1), 1 - dist.get_rank()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        for call in (lambda: dist.all_reduce(tensor), lambda: dist.isend(tensor, peer)):
            with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
                call()
    dist.all_reduce(tensor)
    assert holds(tensor, 2)


@in_each_mode(2)
@pytest.mark.parametrize("call", ["all_reduce", "strided all_reduce", "transfer"])
@pytest.mark.parametrize("waited_for", ["meanwhile", "afterwards"])
def test_calls_leave_another_threads_capture_whole(wait, call, waited_for):
    """The group is new, so that the call also pins memory."""
    rank, group, captured = dist.get_rank(), dist.new_group(), full(5, 0)
    tensor = full(2 * MIB, rank + 1)[:: 2 if "strided" in call else 1]
    torch._C._host_emptyCache()

    def communicate():
        with torch.cuda.stream(stream):
            if call == "transfer":
                work = dist.irecv(tensor, 0, group) if rank else dist.isend(tensor, 1, group)
            else:
                work = dist.all_reduce(tensor, group=group, async_op=True)
            if waited_for == "meanwhile":
                work.wait(timedelta(seconds=60))
            return work

    stream = torch.cuda.Stream()
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(torch.cuda.CUDAGraph()):
        captured.add_(1)
        work = thread.submit(communicate).result()
        time.sleep(0.2)
    work.wait()
    assert holds(tensor, 1 if call == "transfer" else 3)


@in_each_mode(2)
def test_a_callback_behind_later_calls_waits_for_its_futures_stream(wait):
    rank, tensor, values = dist.get_rank(), full(4, 1), full(5000, 7)

    def write_late(_):
        written = torch.zeros_like(values)
        stall(0.2)
        return written.copy_(values)

    make_late(1)
    future = dist.all_reduce(tensor, async_op=True).get_future()
    if rank == 0:
        future = future.then(write_late)
    later = dist.barrier(async_op=True)
    assert rank or holds(future.then(lambda done: done.value().cpu()).wait(), 7)
    later.wait()
