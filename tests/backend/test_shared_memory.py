"""The queues in shared memory, and ranks that must agree on whether to use them."""

import os
import resource
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from paths import group_as_between_machines
from random_cases import all_gather_single

pytestmark = pytest.mark.ranks(3)

# Either side of each size at which a piece takes another way, or becomes two.
LENGTHS = [size + more for size in (80, 64 << 10, 128 << 10, 3 << 19) for more in (-1, 0, 1)]


def shared_files():
    """Return the queues' files that this process has mapped, by inode."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:pytorch-mpi" in line}


def values(rank, length):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 80, (length,), generator=generator, dtype=torch.uint8)


def assert_works(group, lengths=LENGTHS):
    for length in lengths:
        inputs = [values(rank, length) for rank in range(group.size())]
        total, copy = inputs[group.rank()].clone(), inputs[group.rank()].clone()
        gathered = torch.zeros(group.size() * length, dtype=torch.uint8)
        dist.all_reduce(total, group=group)
        dist.broadcast(copy, 1, group)
        all_gather_single(gathered, inputs[group.rank()], group=group)
        assert torch.equal(total, sum(inputs))
        assert torch.equal(copy, inputs[1])
        assert torch.equal(gathered, torch.cat(inputs))


@pytest.mark.parametrize("ranks", [[0, 1], [0, 1, 2]], ids=str)
def test_ranks_of_one_machine_share_memory(ranks):
    before = shared_files()
    group = dist.new_group(ranks)
    if dist.get_rank() in ranks:
        assert len(shared_files() - before) == 1
        assert_works(group, [*LENGTHS, (8 << 20) + 1])
        dist.destroy_process_group(group)
        del group
        # The group's worker, if it has one, ends in its own time.
        deadline = time.monotonic() + 60
        while not shared_files() <= before:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize("declining", [0, 2])
def test_one_rank_that_declines_takes_all_off_shared_memory(declining):
    before = shared_files()
    group = group_as_between_machines() if dist.get_rank() == declining else dist.new_group()
    assert shared_files() <= before
    assert_works(group)


@pytest.mark.parametrize("refused", [0, 2])
def test_one_rank_that_the_system_refuses_takes_all_off_shared_memory(refused):
    before, limits = shared_files(), resource.getrlimit(resource.RLIMIT_NOFILE)
    if dist.get_rank() == refused:
        lowest_free = os.dup(0)
        os.close(lowest_free)
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        group = dist.new_group()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert shared_files() <= before
    assert_works(group)


def test_a_sender_that_runs_ahead_waits_for_room_and_can_time_out():
    dist.barrier()
    group = dist.new_group([0, 1], timeout=timedelta(seconds=2))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="timed out after 2 s waiting for rank 1"):
            for _ in range(100):
                dist.broadcast(torch.ones(1), 0, group)
    dist.barrier()
