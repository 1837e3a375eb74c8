"""A rank that only sends is held back, so that its receiver's memory does not fill."""

import time
from datetime import timedelta

import jobs
import pytest
import torch
import torch.distributed as dist
from paths import PATHS, on_each_path

# What a receiver may be left with. A message counts as 512 bytes more than it has.
BACKLOG = 4 << 20


def broadcast(tensor, group):
    dist.broadcast(tensor, 0, group)


def scatter(tensor, group):
    dist.scatter(tensor, None if group.rank() else [tensor.clone()] * 2, 0, group)


def gather(tensor, group):
    dist.gather(tensor, [tensor, tensor.clone()] if group.rank() else None, 1, group)


def reduce(tensor, group):
    dist.reduce(tensor, 1, group=group)


def send(tensor, group):
    dist.recv(tensor, 0, group) if group.rank() else dist.send(tensor, 1, group)


@on_each_path(3)
@pytest.mark.parametrize("call", [broadcast, scatter, gather, reduce, send])
def test_a_sender_stays_near_its_slow_receiver(tmp_path, path, call):
    rank, group = dist.get_rank(), dist.new_group([0, 1])
    if rank == 2:
        return
    size = 16_000 if call is send else 60_000
    sent = torch.from_file(f"{tmp_path}/sent", shared=True, size=1, dtype=torch.int64)
    # An open receive keeps MPI reading, so that no socket holds the sender back.
    last = dist.irecv(torch.zeros(1), 0) if rank else None
    lead = 0
    for number in range(1, 6 * BACKLOG // size):
        tensor = torch.full((size // 4,), 0 if rank else number, dtype=torch.int32)
        call(tensor, group)
        if rank == 0:
            sent.fill_(number)
            continue
        assert tensor[[0, -1]].tolist() == [number] * 2
        lead = max(lead, int(sent) - number)
        time.sleep(0.001)
    last.wait() if rank else dist.send(torch.zeros(1), 1)
    # A receiver that is kept from its core for a second lets sends have a second backlog.
    assert lead * size < 2.1 * BACKLOG


@on_each_path(3)
def test_empty_calls_pass_the_point_at_which_their_sender_is_held_back(path):
    group, tensor = dist.new_group([0, 1]), torch.tensor([dist.get_rank() + 1])
    if dist.get_rank() == 2:
        return
    for _ in range(BACKLOG // 512 + 2):
        broadcast(tensor[:0], group)
    broadcast(tensor, group)
    assert tensor.item() == 1


@on_each_path(3)
def test_more_than_the_backlog_may_be_sent_before_the_first_receive(path):
    # Within a machine, MPI itself waits for the receiver of more than 4 KiB.
    rank, numbers = dist.get_rank(), range(BACKLOG // 3200)
    for number in numbers:
        dist.send(torch.full((400,), number), (rank + 1) % 3)
    dist.barrier()
    tensor = torch.empty(400, dtype=torch.int64)
    for number in numbers:
        dist.recv(tensor, (rank - 1) % 3)
        assert tensor.eq(number).all()


@pytest.mark.ranks(3, **PATHS["tcp"])
def test_a_root_is_not_held_back_by_a_receiver_that_is_one_call_behind():
    rank, group = dist.get_rank(), dist.new_group([0, 1], timeout=timedelta(seconds=30))
    if rank == 2:
        return
    for number in range(3 * BACKLOG // 60_000):
        tensor = torch.full((15_000,), -1 if rank else number, dtype=torch.int32)
        for call in (send, broadcast) if rank else (broadcast, send):
            call(tensor if call is broadcast else torch.zeros(1), group)
        assert tensor[[0, -1]].tolist() == [number] * 2


@pytest.mark.extended
def test_sends_that_wait_for_credit_leave_when_their_rank_ends(tmp_path):
    source = """
        dist.init_process_group("mpi")
        tensor, tags = torch.ones(4000), [0] * 300 + [1]
        if dist.get_rank() == 0:
            dist.irecv(torch.zeros(1), 1)  # Under this name, it may stay unmatched.
            for tag in tags:
                dist.isend(tensor, 1, tag=tag)
        else:
            total = 0
            for tag in reversed(tags):
                dist.recv(tensor.zero_(), 0, tag=tag)
                total += int(tensor[-1])
            say(total)
    """
    assert jobs.run_script(tmp_path, source, ranks=2).succeeded().lines == ["301"]
