"""A rank that only sends is held back, so that its receiver's memory does not fill."""

import time

import pytest
import torch
import torch.distributed as dist
from paths import on_each_path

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
