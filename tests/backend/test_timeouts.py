"""Once a call has timed out, its tensors are the caller's again, and it can be tried anew."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from paths import impatient_group, on_each_path
from random_cases import all_gather_single

pytestmark = [pytest.mark.extended, on_each_path(3)]

LENGTH = 4 << 20


def times_out():
    return pytest.raises(dist.DistBackendError, match="timed out")


@pytest.mark.parametrize("is_tried_again", [False, True])
def test_a_late_receiver_gets_nothing_of_a_send_that_timed_out(path, is_tried_again):
    rank, group, tensor = dist.get_rank(), impatient_group(), torch.ones(LENGTH)
    if rank == 0:
        with times_out():
            dist.send(tensor, 1, group)
        tensor.fill_(2)
    dist.barrier()
    if rank == 0 and is_tried_again:
        dist.send(torch.full((LENGTH,), 3.0), 1, group)
    if rank == 1:
        if is_tried_again:
            dist.recv(tensor, 0, group)
            assert tensor.eq(3).all()
        with times_out():
            dist.recv(tensor.zero_(), 0, group)
        assert not tensor.any()
    dist.barrier()


@pytest.mark.parametrize("is_first_call", [True, False])
@pytest.mark.parametrize("afterwards", ["freed", "refilled"])
def test_the_tensors_of_a_collective_that_timed_out_are_left_alone(path, afterwards, is_first_call):
    rank, group = dist.get_rank(), impatient_group([0, 1])
    # Freeing this much returns it to the system, so that any later use is a crash.
    output, own = torch.zeros(8 * LENGTH), torch.ones(4 * LENGTH)
    dist.barrier()
    if rank < 2 and not is_first_call:  # From then on, ranks of one machine lend their tensors.
        all_gather_single(output[:LENGTH], own[: LENGTH // 2], group=group)
    if rank == 0:
        with times_out():
            all_gather_single(output, own, group=group)
        for tensor in (output, own):
            tensor.untyped_storage().resize_(0) if afterwards == "freed" else tensor.fill_(7)
    dist.barrier()
    if rank == 1:
        with times_out():
            all_gather_single(output, own, group=group)
        assert not output.eq(7).any()
    dist.barrier()
    if rank == 0 and afterwards == "refilled":
        assert output.eq(7).all()


def test_a_group_that_a_rank_was_late_for_can_be_made_again(path):
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(3)
    with pytest.raises(dist.DistBackendError, match="timed out after 1 s waiting for rank 1"):
        dist.new_group(timeout=timedelta(seconds=1))
    tensor = torch.tensor([10 ** dist.get_rank()])
    dist.all_reduce(tensor, group=dist.new_group(timeout=timedelta(seconds=30)))
    assert tensor.item() == 111


def test_a_coalesced_handle_raises_only_when_no_part_is_under_way(path):
    rank, group, tensors = dist.get_rank(), impatient_group(), torch.zeros(2, 1)
    if rank == 0:
        group._start_coalescing(tensors.device)
        for tag, tensor in enumerate(tensors):
            group.recv([tensor], 1, tag)
        with times_out():
            group._end_coalescing(tensors.device).wait()
    dist.barrier()
    if rank == 1:
        dist.send(torch.ones(1), 0, group, tag=1)
    dist.barrier()
    time.sleep(0.3)
    assert not tensors.any()
