"""Send and receive."""

import gc
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from paths import on_each_path
from random_cases import assert_all_same, assert_same

pytestmark = pytest.mark.ranks(3)

# Inside its envelope, and in several pieces.
lengths = pytest.mark.parametrize("length", [3, 700_000])


def message(length, mark):
    return torch.arange(length) + 1_000_000 * mark


def room(length):
    return torch.zeros(length, dtype=torch.int64)


@lengths
def test_two_ranks_that_both_post_irecv_and_then_isend_finish(length):
    rank = dist.get_rank()
    if rank < 2:
        received = room(length)
        receive = dist.irecv(received, 1 - rank)
        send = dist.isend(message(length, rank), 1 - rank)
        receive.wait()
        send.wait()
        assert_same(received, message(length, 1 - rank))


@lengths
def test_tags_match_in_any_order_and_equal_tags_in_order(length):
    tags = [0, 2**31 - 1, 2**23, 2**15, -1, 7, 7]
    if dist.get_rank() == 0:
        for work in [dist.isend(message(length, i), 1, tag=tag) for i, tag in enumerate(tags)]:
            work.wait()
    if dist.get_rank() == 1:
        for index in [5, 6, 4, 3, 2, 1, 0]:
            received = room(length)
            dist.recv(received, 0, tag=tags[index])
            assert_same(received, message(length, index))


@lengths
def test_receiving_from_any_source_never_mixes_senders(length):
    if dist.get_rank() != 0:
        dist.send(message(length, dist.get_rank()), 0)
        return
    first, second = room(length), room(length)
    work = dist.irecv(first)
    second_source = dist.recv(second)
    work.wait()
    assert {work._source_rank(), second_source} == {1, 2}
    assert_same(first, message(length, work._source_rank()))
    assert_same(second, message(length, second_source))


@lengths
def test_batch_isend_irecv_around_a_ring(length):
    rank, received = dist.get_rank(), room(length)
    batch = [
        dist.P2POp(dist.isend, message(length, rank), (rank + 1) % 3),
        dist.P2POp(dist.irecv, received, (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_same(received, message(length, (rank - 1) % 3))


@lengths
def test_handles_are_true_to_the_transfer_without_wait(length):
    rank, received = dist.get_rank(), room(length)
    if rank == 1:
        work = dist.irecv(received, 0)
        future = work.get_future()
        with pytest.raises(RuntimeError, match="still under way"):
            work.wait(timedelta(milliseconds=50))
        assert not (work.is_completed() or future.done())
    dist.barrier()
    if rank == 0:
        work = dist.isend(message(length, 4), 1)
    while rank < 2 and not work.is_completed():
        time.sleep(0.01)
    if rank == 1:
        assert_all_same([received, future.wait()[0]], 2 * [message(length, 4)])


@lengths
def test_dropped_handles_lose_nothing(length):
    rank, received = dist.get_rank(), room(length)
    if rank == 0:
        dist.isend(message(length, 5), 1)
        gc.collect()
        room(length)  # Would overwrite the message, had its memory been freed.
    dist.barrier()
    if rank == 1:
        dist.irecv(received, 0)
        while not torch.equal(received, message(length, 5)):
            time.sleep(0.01)


def test_transfers_pass_a_collective_that_is_waiting():
    rank, tensor = dist.get_rank(), message(700_000, dist.get_rank())
    if rank == 0:
        barrier = dist.barrier(async_op=True)
        dist.send(tensor, 1)
        barrier.wait()
        return
    if rank == 1:
        dist.recv(tensor, 0)
        assert_same(tensor, message(700_000, 0))
    dist.barrier()


@lengths
def test_a_shorter_message_fills_the_front(length):
    if dist.get_rank() == 0:
        dist.send(message(length, 1), 2)
    if dist.get_rank() == 2:
        received = torch.full((length + 2, 2), -1)[:, 0]
        dist.recv(received, 0)
        assert_same(received, torch.cat([message(length, 1), torch.tensor([-1, -1])]))


@lengths
def test_a_longer_message_is_an_error_and_the_next_one_arrives(length):
    too_long = pytest.raises(RuntimeError, match=f"has {8 * length} bytes, more than the receiving")
    if dist.get_rank() == 0:
        if length > 3:
            with too_long:
                dist.send(message(length, 1), 1)
        else:
            dist.send(message(length, 1), 1)  # It has left before the receiver sees it.
        dist.send(message(2, 2), 1)
    if dist.get_rank() == 1:
        received = room(2)
        with too_long:
            dist.recv(received, 0)
        dist.recv(received, 0)
        assert_same(received, message(2, 2))


@on_each_path(3)
def test_the_cost_of_a_send_does_not_grow_with_those_outstanding(path):
    count, rank = 3000, dist.get_rank()
    tensors = list(message(count * 1000, 1).view(count, -1) * (rank == 0))
    dist.barrier()
    if rank == 0:
        started = time.process_time()
        works = [dist.isend(tensor, 1) for tensor in tensors]
        spent = time.process_time() - started
        for work in works:
            work.wait()
        assert spent < 1
    if rank == 1:
        time.sleep(2)  # Computing, so that nothing is taken off the sender.
        for tensor in tensors:
            dist.recv(tensor, 0)
        assert_same(torch.cat(tensors), message(count * 1000, 1))
