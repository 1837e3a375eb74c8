"""What a program that names NCCL takes for granted, and what one that names MPI or Gloo keeps.

A barrier of the default group holds a peer back until the other rank has made its call.
"""

import functools
import os
import time
from datetime import timedelta
from unittest import mock

import jobs
import pytest
import torch
import torch.distributed as dist
from paths import group_named

on_three_ranks = pytest.mark.ranks(3)
LARGE = 1 << 18
CPU = torch.device("cpu")

named = functools.cache(group_named)


def start_late_exchange(group):
    """Rank 0 starts a batch, whose first receive rank 1 serves only after the second has ended."""
    large, small = torch.zeros(LARGE), torch.zeros(2)
    if dist.get_rank() == 0:
        batch = [dist.P2POp(dist.irecv, t, 1, group, tag) for tag, t in enumerate([large, small])]
        return dist.batch_isend_irecv(batch), large, small
    if dist.get_rank() == 1:
        dist.send(small + 2, 0, group, tag=1)
    return None, large, small


@on_three_ranks
@pytest.mark.parametrize("name", ["nccl", "mpi", "gloo"])
def test_the_handle_popped_from_a_batch_waits_for_all_of_it(name):
    group = named(name)
    works, large, small = start_late_exchange(group)
    if dist.get_rank() == 0:
        assert len(works) == (1 if name == "nccl" else 2)
        work = works.pop()
        while not small.all():
            time.sleep(0.001)
        with pytest.raises(dist.DistBackendError, match="still under way"):
            work.wait(timedelta(milliseconds=20))
    dist.barrier()
    if dist.get_rank() == 1:
        dist.send(large + 1, 0, group)
    if dist.get_rank() == 0:
        work.wait()
        assert (large.unique().tolist(), small.tolist()) == ([1], [2, 2])


@on_three_ranks
@pytest.mark.parametrize("name", ["mpi", "gloo"])
def test_other_backends_keep_a_handle_for_each_entry_of_a_batch(name):
    group = named(name)
    works, large, small = start_late_exchange(group)
    if dist.get_rank() == 0:
        works[1].wait()
        assert small.tolist() == [2, 2]
    dist.barrier(group)  # The first receive is still posted, and holds up nothing.
    if dist.get_rank() == 1:
        dist.send(large + 1, 0, group)
    if dist.get_rank() == 0:
        works[0].wait()
        assert large.unique().tolist() == [1]


@on_three_ranks
def test_a_collective_runs_behind_its_groups_batches():
    """So the all-reduce adds up what the batch has received."""
    group = named("nccl")
    _, large, _ = start_late_exchange(group)
    work = dist.all_reduce(large[:4], group=group, async_op=True)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.send(torch.full((LARGE,), 7.0), 0, group)
    work.wait()
    assert large[:4].tolist() == [7] * 4


@on_three_ranks
def test_a_wrong_argument_in_a_batch_leaves_the_group_usable():
    group, tensor = named("nccl"), torch.ones(1)
    expanded = dist.P2POp(dist.irecv, tensor.expand(2), (dist.get_rank() + 1) % 3, group)
    with pytest.raises(ValueError, match="expanded tensor"):
        dist.batch_isend_irecv([expanded])
    dist.all_reduce(tensor, group=group)
    assert tensor.item() == 3


@on_three_ranks
def test_the_coalescing_manager_gives_one_handle_for_sends_and_receives():
    group, rank, received = named("nccl"), dist.get_rank(), torch.zeros(LARGE)
    with dist._coalescing_manager(group, CPU, async_ops=True) as manager:
        dist.irecv(received, (rank - 1) % 3, group)
        dist.isend(torch.full((LARGE,), rank + 1.0), (rank + 1) % 3, group)
    [work] = manager.works
    work.wait()
    assert received.unique().tolist() == [(rank - 1) % 3 + 1]


@on_three_ranks
@pytest.mark.parametrize("length", [2, LARGE])
@pytest.mark.parametrize("name", ["nccl", "gloo"])
def test_a_shorter_message_is_an_error_only_under_nccl(name, length):
    group, received = named(name), torch.zeros(2 * length)
    refused = pytest.raises(dist.DistBackendError, match=f"{4 * length} bytes, fewer than the rec")
    if dist.get_rank() == 0:
        work = dist.isend(torch.ones(length), 1, group)
        if name == "nccl" and length == LARGE:  # A small one has left before the receiver sees it.
            with refused:
                work.wait()
        else:
            work.wait()
    if dist.get_rank() == 1 and name == "nccl":
        with refused:
            dist.recv(received, 0, group)
        assert not received.any()
    elif dist.get_rank() == 1:
        dist.recv(received, 0, group)
        assert torch.equal(received, torch.cat([torch.ones(length), torch.zeros(length)]))


@on_three_ranks
@pytest.mark.parametrize("name", ["nccl", "mpi"])
def test_the_options_hold_the_time_out_that_is_used(name):
    group = group_named(name, timeout=timedelta(seconds=77))
    options = group._get_backend(CPU).options
    assert (options.backend, options._timeout) == (name, timedelta(seconds=77))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=78), group)
    assert options._timeout == timedelta(seconds=78)
    options._timeout = timedelta(milliseconds=20)
    with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.02 s"):
        dist.recv(torch.ones(1), group=group)


@on_three_ranks
@pytest.mark.parametrize("name", ["nccl", "mpi"])
def test_the_future_of_an_all_gather_is_one_stacked_tensor_only_under_nccl(name):
    parts, own = list(torch.zeros(3, 2)), torch.arange(2.0) + 10 * dist.get_rank()
    value = dist.all_gather(parts, own, named(name), async_op=True).get_future().wait()
    rows = [[0, 1], [10, 11], [20, 21]]
    assert [tensor.tolist() for tensor in value] == ([rows] if name == "nccl" else rows)
    assert [part.tolist() for part in parts] == rows


@on_three_ranks
@pytest.mark.filterwarnings("ignore:.*Work::synchronize")
@pytest.mark.parametrize("by", ["synchronize", "_wait_for_pending_works", "destroy_process_group"])
def test_a_call_can_be_finished_without_wait(by):
    group, tensor = group_named("nccl"), torch.ones(LARGE)
    if dist.get_rank() == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier()
    if dist.get_rank() != 0:
        time.sleep(0.1)
        work = dist.all_reduce(tensor, group=group, async_op=True)
    if by == "synchronize":
        work.synchronize()
    elif by == "destroy_process_group":
        del work
        dist.destroy_process_group(group)
    else:
        group._wait_for_pending_works()
    assert tensor.unique().tolist() == [3]


@on_three_ranks
def test_nccls_check_for_nan_looks_at_what_is_sent():
    with mock.patch.dict(os.environ, TORCH_NCCL_NAN_CHECK="1"):
        group = group_named("nccl")
    rank, tensor = dist.get_rank(), torch.tensor([1, torch.nan])
    with pytest.raises(RuntimeError, match="all_reduce: this rank's input holds a NaN"):
        dist.all_reduce(tensor, group=group)
    with pytest.raises(RuntimeError, match="send: this rank's input holds a NaN"):
        dist.isend(tensor, (rank + 1) % 3, group)
    dist.broadcast(tensor.fill_(5) if rank == 0 else tensor, 0, group)
    assert tensor.tolist() == [5, 5]


@pytest.mark.parametrize("handle", ["kept", pytest.param("dropped", marks=pytest.mark.extended)])
def test_a_failure_that_nobody_waited_for_fails_the_process(tmp_path, handle):
    source = f"""
        dist.init_process_group("mpi")
        # In a world of one, only a message to itself can fail.
        group, tensor = dist.new_group(backend="nccl"), torch.zeros(4)
        work = group.recv([tensor], 0, 0)
        group.send([torch.ones(2)], 0, 0).wait()
        while not work.is_completed():
            time.sleep(0.001)
        if {handle == "dropped"}:
            del work
        say(tensor.tolist())
    """
    outcome = jobs.run_script(tmp_path, source, PYTORCH_MPI_REPLACES="nccl")
    assert (outcome.status, outcome.lines) == (1, ["[0.0, 0.0, 0.0, 0.0]"])
    assert "8 bytes, fewer than the receiving tensor's 16" in outcome.stderr
    assert "never waited for that call" in outcome.stderr


@on_three_ranks
def test_a_failed_batch_is_reported_although_a_collective_has_waited_for_it():
    group = group_named("nccl")
    if dist.get_rank() != 0:
        return
    group._get_backend(CPU).options._timeout = timedelta(milliseconds=20)
    dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.zeros(1), 1, group)])
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    with pytest.raises(dist.DistBackendError, match="recv from rank 1 with tag 0 failed"):
        group._wait_for_pending_works()


@pytest.mark.extended
def test_a_call_that_fails_after_the_program_has_ended_fails_the_process(tmp_path):
    source = """
        dist.init_process_group("mpi")
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True)
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2)
    assert outcome.status != 0
    assert "rank 1 exited without taking part" in outcome.stderr
    assert "never waited for that call" in outcome.stderr


@on_three_ranks
@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("gloo", {}),
        ("nccl", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}),
        ("nccl", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}),
        ("nccl", {"TORCH_NCCL_BLOCKING_WAIT": "1"}),
    ],
)
def test_a_program_may_ask_to_recover_from_a_failed_collective(tmp_path, name, variables):
    with mock.patch.dict(os.environ, variables):
        group = group_named(name)
    log, stderr = tmp_path / f"log{dist.get_rank()}", os.dup(2)
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    try:
        with pytest.raises(dist.DistBackendError, match="calls differ"):
            dist.all_reduce(torch.ones(1 + dist.get_rank()), group=group)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    assert "non-zero status" not in log.read_text()


@pytest.mark.extended
def test_a_failed_collective_fails_the_process_even_if_the_error_is_caught(tmp_path):
    source = """
        dist.init_process_group("mpi")
        try:
            dist.all_reduce(torch.ones(1 + dist.get_rank()), group=dist.new_group(backend="nccl"))
        except RuntimeError:
            say("saved")
        dist.barrier()
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2, PYTORCH_MPI_REPLACES="nccl")
    assert (outcome.status, outcome.lines) == (1, ["saved", "saved"])
    assert "set TORCH_NCCL_ASYNC_ERROR_HANDLING=0" in outcome.stderr
