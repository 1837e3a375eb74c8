"""Who waits for whom in sends and receives of CUDA tensors."""

import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import cuda_jobs
import pytest
import stand_in
import torch
import torch.distributed as dist
from cuda_jobs import (
    MIB,
    full,
    holds,
    in_each_mode,
    make_late,
    stall,
    streams_wait,
    warm_up,
)

pytestmark = cuda_jobs.marks


@streams_wait
def test_sends_and_receives_behind_a_long_kernel_return_at_once():
    rank, tensor = dist.get_rank(), full(MIB, 0)
    for seconds, late in ((0, full(MIB, 4)), (1, full(MIB, 5))):  # The first pins memory.
        dist.barrier()
        stall(seconds)
        kernels_end = torch.cuda.current_stream().record_event()
        if rank == 0:
            dist.send(tensor.copy_(late), 1)
        else:
            assert dist.recv(tensor, 0) == 0
    assert not kernels_end.query()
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
