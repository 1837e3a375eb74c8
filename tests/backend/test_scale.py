"""Very large tensors and very long runs."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from memory import kernel_figure, peak
from random_cases import all_gather_single, reduce_scatter_single

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2)]

MIB = 1 << 20


def resident():
    gc.collect()
    return kernel_figure("/proc/self/status", "VmRSS:")


def test_more_than_2_to_the_31_elements():
    enough = torch.tensor(kernel_figure("/proc/meminfo", "MemAvailable:") > 8192 * MIB)
    dist.all_reduce(enough, dist.ReduceOp.MIN)
    if not enough:
        pytest.skip("it needs 8 GiB of free memory")
    # The period is prime, so a piece that lands in the wrong place shows.
    rank, pattern = dist.get_rank(), torch.arange(251, dtype=torch.uint8)
    rows = torch.empty(2 * (2**30 // 251 + 1000), 251, dtype=torch.uint8)
    halves = rows.chunk(2)
    assert rows.numel() > 2**31

    def holds(tensor, expected):
        return all(torch.equal(part, expected.expand_as(part)) for part in tensor.split(100_000))

    rows.copy_(pattern + rank)
    peak_before = peak()
    dist.all_reduce(rows)
    assert peak() - peak_before < 64 * MIB
    assert holds(rows, 2 * pattern + 1)

    dist.broadcast(rows.copy_(pattern + rank), 1)
    assert holds(rows, pattern + 1)
    (dist.recv if rank else dist.send)(rows.copy_(pattern + rank), 1 - rank)
    assert holds(rows, pattern)
    reduce_scatter_single(halves[rank], rows.copy_(pattern + rank))
    halves[rank].add_(rank)
    all_gather_single(rows, halves[rank])
    assert holds(halves[0], 2 * pattern + 1)
    assert holds(halves[1], 2 * pattern + 2)


def mixed_collectives(group, seed, count):
    shared, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
    pending = []
    for _ in range(count):
        length = shared.choice([1, 300, 300, 20_000])
        tensor = torch.full((2 * length,), dist.get_rank() + 1.0)
        collective, arguments, total = shared.choice(
            [
                (dist.all_reduce, [tensor], 6),
                (dist.broadcast, [tensor, 1], 4),
                (all_gather_single, [tensor, tensor[:length].clone()], 3),
                (dist.all_to_all_single, [tensor, tensor], 3),
            ]
        )
        work = collective(*arguments, group=group, async_op=own.random() < 0.5)
        waitable = work.get_future() if work and own.random() < 0.5 else work
        pending.append((waitable, tensor, total * length))
        while len(pending) > own.randrange(5):
            waitable, tensor, expected = pending.pop(own.randrange(len(pending)))
            if waitable:
                waitable.wait()
            assert tensor.sum().item() == expected
    dist.barrier(group)


def test_100_000_collectives_from_several_threads_leave_memory_flat():
    groups = [dist.new_group() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(mixed_collectives, groups, range(4), 4 * [2_500]))
        before = resident()
        list(threads.map(mixed_collectives, groups, range(4, 8), 4 * [25_000]))
        growth = resident() - before
    assert growth < 3 * MIB, growth  # 32 bytes for each collective would be more.


def test_1000_groups_leave_memory_and_threads_flat():
    def use_a_group():
        rank, group, tensor = dist.get_rank(), dist.new_group(), torch.ones(50_000)
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        (dist.recv if rank else dist.send)(tensor, 1 - rank, group)
        dist.destroy_process_group(group)
        assert tensor.eq(2).all()

    def threads():
        time.sleep(1)  # They end in their own time.
        return len(list(Path("/proc/self/task").iterdir()))

    for _ in range(200):
        use_a_group()
    threads_before, before = threads(), resident()
    for _ in range(1000):
        use_a_group()
    assert threads() <= threads_before
    growth = resident() - before
    assert growth < 2 * MIB, growth
