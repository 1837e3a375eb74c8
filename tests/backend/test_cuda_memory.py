"""A board's GPU and its pinned memory share little room, so calls must not hold on to any."""

import gc
from datetime import timedelta

import cuda_jobs
import pytest
import random_cases
import stand_in
import torch
import torch.distributed as dist
from cuda_jobs import MIB, full, holds, in_each_mode, make_late, on_ranks, stall, streams_wait
from networks import run_on_hosts

pytestmark = cuda_jobs.marks


def bytes_in_use():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_stats().get("active_bytes.all.current", 0)


@streams_wait
@pytest.mark.parametrize("how", ["blocking", "waited for", "coalesced"])
def test_a_loop_reuses_its_memory_while_a_peer_is_late(how):
    def gather(turn):
        own, whole = base + turn, torch.empty(24 * MIB, device="cuda")
        if how == "coalesced":
            with dist._coalescing_manager(device=own.device, async_ops=True) as calls:
                random_cases.all_gather_single(whole, own)
            calls.wait()
        elif work := random_cases.all_gather_single(whole, own, async_op=how != "blocking"):
            work.wait()
        return whole.sum(dtype=torch.float64)

    base = full(12 * MIB, dist.get_rank())
    gather(0)
    make_late(1, seconds=1)
    before = torch.cuda.memory_reserved()
    sums = [gather(turn) for turn in range(8)]
    assert dist.get_rank() == 1 or not torch.cuda.current_stream().query()
    assert torch.cuda.memory_reserved() == before
    assert [each.item() for each in sums] == [12 * MIB * (2 * turn + 1) for turn in range(8)]


@streams_wait
def test_a_wait_on_another_stream_does_not_give_the_memory_back_to_the_callers():
    rank, sevens, whole = dist.get_rank(), full(MIB, 7), full(2 * MIB, 0)
    own = full(MIB, rank + 1)
    torch.cuda.empty_cache()
    # It holds up the group's stream, and not the caller's.
    with torch.cuda.stream(other := torch.cuda.Stream()):
        first = full(1, 0)
        stall(0.2)
        dist.all_reduce(first)
    work = random_cases.all_gather_single(whole, own, async_op=True)
    with torch.cuda.stream(other):
        work.wait()
    del own, work
    newcomers = [sevens.clone() for _ in range(20)]
    torch.cuda.synchronize()
    assert whole.cpu().equal(torch.tensor([1.0, 2]).repeat_interleave(MIB))
    assert all(holds(each, 7) for each in newcomers)


def test_across_hosts_fsdp2_needs_no_more_memory_when_streams_wait(tmp_path):
    source = """
        from torch.distributed.fsdp import fully_shard
        torch.cuda.set_device(0)
        dist.init_process_group("nccl")
        model = torch.nn.Sequential(*(torch.nn.Linear(1536, 2048) if n % 2 else
                                      torch.nn.Linear(2048, 1536) for n in range(12)))
        for module in (*model, model):
            fully_shard(module)
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(1, 2048).cuda()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        is_ahead = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        say(torch.cuda.max_memory_reserved(), is_ahead)
    """
    peaks, layer = {}, 1536 * 2048 * 4
    for wait in cuda_jobs.WAITS:
        variables = cuda_jobs.variables(wait, PYTORCH_MPI_REPLACES="nccl")
        lines = run_on_hosts(tmp_path, source, "12", RATE="1gbit", **variables).lines
        peaks[wait] = max(int(line.split()[0]) for line in lines)
    print(f"peaks of reserved memory: {peaks}; a layer has {layer}")
    assert [line.split()[1] for line in lines] == ["True", "True"]
    assert peaks["stream"] <= peaks["host"] + layer


@on_ranks(2, "host")
@pytest.mark.parametrize("failure", ["calls differ", "timed out"])
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_collective_that_fails_gives_its_memory_back(failure, step):
    rank, before = dist.get_rank(), bytes_in_use()
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=60 if failure == "calls differ" else 1))
    if rank == 0 or failure == "calls differ":
        with pytest.raises(dist.DistBackendError, match=failure):
            dist.all_reduce(full((3 + rank) * MIB, 1)[::step], group=group)
    assert bytes_in_use() <= before  # An earlier test's tensor may go meanwhile.
    dist.barrier()


@stand_in.required
@on_ranks(1, "host")
def test_memory_that_a_stuck_copy_may_write_is_never_reused():
    group, before = dist.new_group(timeout=timedelta(seconds=0.2)), bytes_in_use()
    tensors = [full(MIB, 1), full(MIB, 2)]
    with (
        stand_in.copies_taking(latency=1),
        pytest.raises(dist.DistBackendError, match="waiting for this rank's device"),
    ):
        dist.all_gather(tensors[:1], tensors[1], group)
    tensors.clear()
    assert bytes_in_use() == before + (2 << 20)


@stand_in.required
@in_each_mode(2)
def test_a_board_that_is_nearly_full_has_room_for_a_call_of_any_size(wait):
    group, tensor = dist.new_group(), full(100 * MIB, 1)
    torch._C._host_emptyCache()
    with stand_in.only_free(34 << 20):
        dist.all_reduce(tensor, group=group)
    assert holds(tensor, 2)
