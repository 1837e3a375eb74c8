"""Who waits for whom. Each of the backend's stream waits has a test here that fails without it."""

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
from cuda_jobs import MIB, full, holds, in_each_mode, make_late, on_ranks, stall

from pytorch_mpi.doctor import gpu_cases

pytestmark = cuda_jobs.marks
streams_wait = on_ranks(2, "stream")


def warm_up():
    """Pinning memory can wait for the GPU, so a group's first large call may."""
    dist.all_reduce(full(2 * MIB, 0))
    stall(0)
    dist.barrier()


@streams_wait
def test_a_blocking_call_behind_a_long_kernel_returns_at_once():
    warm_up()
    tensor, copy, late = full(25 * MIB, 0), full(25 * MIB, 0), full(25 * MIB, dist.get_rank() + 1)
    stall(1)
    tensor.copy_(late)
    started = time.monotonic()
    dist.all_reduce(tensor)
    assert time.monotonic() - started < 0.1
    copy.copy_(tensor)
    assert not torch.cuda.current_stream().query()
    assert holds(copy, 3)


@streams_wait
def test_sends_and_receives_behind_a_long_kernel_return_at_once():
    rank, tensor = dist.get_rank(), full(MIB, 0)
    for seconds, late in ((0, full(MIB, 4)), (1, full(MIB, 5))):  # The first pins memory.
        dist.barrier()
        stall(seconds)
        started = time.monotonic()
        if rank == 0:
            dist.send(tensor.copy_(late), 1)
        else:
            assert dist.recv(tensor, 0) == 0
    assert time.monotonic() - started < 0.1
    assert holds(tensor, 5)


@in_each_mode(2)
@pytest.mark.parametrize("by", ["handles", "polling", "futures", "one handle", "one future"])
def test_messages_match_in_any_order_however_they_are_awaited(wait, by):
    """Together they are more than the pinned memory that lets a stream wait for them."""
    rank, group, device = dist.get_rank(), dist.group.WORLD, torch.device("cuda")
    for _ in range(10):
        sent = [full(MIB // 2, 10 * rank + tag) for tag in range(2)]
        received = [full(MIB // 2, -1) for _ in sent]
        if "one" in by:
            group._start_coalescing(device)
        works = [dist.isend(sent[1], 1 - rank, tag=1)]
        works += [dist.irecv(tensor, 1 - rank, tag=tag) for tag, tensor in enumerate(received)]
        time.sleep(0.01 * rank)
        works += [dist.isend(sent[0], 1 - rank, tag=0)]
        if "one" in by:
            works = [group._end_coalescing(device)]
        for work in works:
            while by == "polling" and not work.is_completed():
                time.sleep(0.001)
            if by != "polling":
                (work if "handle" in by else work.get_future()).wait()
        assert all(holds(tensor, 10 - 10 * rank + tag) for tag, tensor in enumerate(received))


@in_each_mode(2)
def test_a_message_whose_tensor_is_freed_spoils_no_other(wait):
    """Rank 0 frees what it sends. Rank 1 keeps the second message, and frees the first."""
    rank, sevens, newcomers = dist.get_rank(), full(MIB, 7), []
    tensors = [full(MIB, 1 - rank) for _ in range(2)]
    torch.cuda.empty_cache()
    make_late(0)
    with stand_in.copies_taking(rate=50e6):
        if rank == 0:
            for tag in range(2):
                dist.isend(tensors.pop(), 1, tag=tag)
                newcomers += [sevens.clone() for _ in range(10)]
        else:
            work = dist.irecv(tensors.pop(), 0, tag=0)
            torch.cuda.synchronize()
            del work
            newcomers += [sevens.clone() for _ in range(10)]
            dist.recv(tensors[0], 0, tag=1)
        dist.barrier()
    assert all(holds(each, 7) for each in newcomers)
    assert all(holds(each, 1) for each in tensors)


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
    make_late(1)
    on_cpu = torch.ones(5)
    if dist.get_rank() == 0:
        weakref.finalize(on_cpu, lambda: is_freeing.set() or may_go_on.wait(10))
    dist.all_reduce(on_cpu, async_op=True)
    del on_cpu
    assert dist.get_rank() == 1 or is_freeing.wait(10)
    dist.all_reduce(on_gpu)
    has_result = torch.cuda.current_stream().query()
    may_go_on.set()
    assert has_result or dist.get_rank() == 1
    assert holds(on_gpu, 2)


@streams_wait
@pytest.mark.parametrize("stuck_in", ["finalizer", "callback"])
@pytest.mark.parametrize("receiver", [0, 1])
def test_messages_move_while_python_holds_up_the_end_of_a_cpu_receive(stuck_in, receiver):
    """Rank 0 is stuck as if a thread held the GIL. It does not wait for a send of its own."""
    warm_up()
    rank, message, total = dist.get_rank(), full(MIB, dist.get_rank()), full(5, 1)
    may_go_on, was_released = threading.Event(), Future()

    def get_stuck(*_):
        was_released.set_result(may_go_on.wait(5))

    make_late(1)
    on_cpu = torch.ones(5)
    if rank == 1:
        dist.send(on_cpu, 0, tag=1)
        time.sleep(0.3)
    elif stuck_in == "callback":
        dist.irecv(on_cpu, 1, tag=1).get_future().add_done_callback(get_stuck)
    else:
        weakref.finalize(on_cpu, get_stuck)
        dist.irecv(on_cpu, 1, tag=1)
        del on_cpu
    work = dist.recv(message, 1 - rank) if rank == receiver else dist.isend(message, receiver)
    dist.all_reduce(total)
    assert holds(total, 2)
    assert holds(message, 1 - receiver)
    may_go_on.set()
    assert rank == 1 or was_released.result(10)
    assert rank == receiver or work.wait()


@in_each_mode(2)
@pytest.mark.parametrize("second", ["receive", "batch"])
def test_a_stuck_callback_holds_up_no_wait_for_another_receive(wait, second):
    tensors = torch.zeros(5), torch.zeros(5)
    may_go_on, was_released = threading.Event(), Future()
    make_late(1)
    if dist.get_rank() == 1:
        for tag in (0, 1):
            dist.send(torch.ones(5), 0, tag=tag)
        return
    first = dist.irecv(tensors[0], 1).get_future()
    first.add_done_callback(lambda _: was_released.set_result(may_go_on.wait(5)))
    if second == "batch":
        dist.group.WORLD._start_coalescing(tensors[1].device)
    work = dist.irecv(tensors[1], 1, tag=1)
    if second == "batch":
        work = dist.group.WORLD._end_coalescing(tensors[1].device)
    future = work.get_future()
    time.sleep(0.8)  # Other threads see both end.
    work.wait()
    may_go_on.set()
    assert future.done()
    assert holds(tensors[1], 1)
    assert was_released.result(10)


@in_each_mode(2)
def test_a_receive_with_a_future_lets_a_larger_one_come_first(wait):
    small, large = full(5, dist.get_rank()), full(20 * MIB, dist.get_rank())
    if dist.get_rank() == 0:
        future = dist.irecv(small, 1, tag=0).get_future()
        dist.recv(large, 1, tag=1)
        future.wait()
    else:
        dist.send(large, 0, tag=1)
        dist.send(small, 0, tag=0)
    assert holds(small, 1)
    assert holds(large, 1)


@in_each_mode(2)
def test_a_send_that_nobody_takes_yet_holds_up_no_receive(wait):
    first, answer = full(MIB, dist.get_rank()), full(5, dist.get_rank())
    if dist.get_rank() == 0:
        dist.isend(first, 1, tag=0)
        work = dist.irecv(answer, 1)
        with ThreadPoolExecutor() as without_a_context:
            without_a_context.submit(work.wait).result()
        assert holds(answer, 1)
        dist.barrier()
    else:
        dist.send(answer, 0)
        dist.barrier()
        dist.recv(first, 0, tag=0)
        assert holds(first, 0)


@streams_wait
def test_a_large_send_may_follow_a_receive_that_a_stream_waits_for():
    with stand_in.strict():
        small, large = full(5, dist.get_rank()), full(20 * MIB, dist.get_rank())
        make_late(1)
        if dist.get_rank() == 0:
            dist.recv(small, 1)
            work = dist.isend(large, 1)
            small.floor()  # A kernel's first launch.
            work.wait()
        else:
            dist.send(small, 0)
            dist.recv(large, 0)
        assert holds(small, 1)
        assert holds(large, 0)


@streams_wait
def test_a_batch_may_hold_a_small_receive_and_a_large_send():
    group, rank = dist.new_group(), dist.get_rank()  # It has yet to pin its memory.
    small, large = full(5, rank), full(20 * MIB, rank)
    torch._C._host_emptyCache()
    with stand_in.strict():
        make_late(1)
        if rank == 0:
            batch = [
                dist.P2POp(dist.irecv, small, 1, group),
                dist.P2POp(dist.isend, large, 1, group),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        else:
            dist.recv(large, 0, group)
            dist.send(small, 0, group)
    assert holds(small, 1)
    assert holds(large, 0)


@streams_wait
def test_a_standing_receive_does_not_use_up_the_memory_of_others():
    group, rank, tensor, last = dist.new_group(), dist.get_rank(), full(2 * MIB, 1), full(1, 1)
    standing = dist.irecv(last, 1 - rank, group, tag=9)
    for seconds in [0] * 9 + [0.5]:
        dist.barrier()
        stall(seconds)
        (dist.recv if rank else dist.send)(tensor, 1 - rank, group)
    assert not torch.cuda.current_stream().query()
    dist.send(full(1, 2), 1 - rank, group, tag=9)
    standing.wait()
    assert holds(last, 2)


@streams_wait
def test_no_stream_waits_in_front_of_a_send_that_the_peer_needs_first():
    with stand_in.strict():
        message, tensor = full(40 * MIB, dist.get_rank() + 1), full(5, 1)
        if dist.get_rank() == 0:
            work = dist.isend(message, 1)
            dist.all_reduce(tensor)
            work.wait()
        else:
            time.sleep(0.1)
            dist.recv(message, 0)
            assert holds(message, 1)
            dist.all_reduce(tensor)
        assert holds(tensor, 2)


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
    """With one entry in all, PyTorch adds them up without a kernel."""
    group = dist.new_group()

    def summed(value):
        entries = dist.get_rank()
        indices, values = torch.full((1, entries), 2).cuda(), full(entries, value)
        tensor = torch.sparse_coo_tensor(indices, values, (4,), is_coalesced=True)
        dist.all_reduce(tensor, group=group)
        return tensor

    with stand_in.strided_copies():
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
