"""What the random cases do not reach: edge values, aliasing, and the less common forms."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from random_cases import all_gather_single, assert_all_same, assert_same, reduce_scatter_single
from torch.distributed import ReduceOp

pytestmark = pytest.mark.ranks(3)

# One length for each algorithm: a single step, and several pieces.
lengths = pytest.mark.parametrize("length", [5, 400_000])


def ramp(length, rank=None):
    """Values that differ by index and by rank. They add up to 6 * ramp(length, 0)."""
    return (torch.arange(length) % 1009 + 1.0) * (1 + (dist.get_rank() if rank is None else rank))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_average_does_not_overflow_where_its_result_fits(dtype):
    big = 2.0 ** (torch.tensor(torch.finfo(dtype).max, dtype=torch.float64).frexp()[1].item() - 1)
    last = -big if dist.get_rank() == 2 else big
    tensor = torch.tensor([big, -big, 1.5 * last, 3.0, torch.inf], dtype=dtype)
    dist.all_reduce(tensor, ReduceOp.AVG)
    assert tensor.tolist() == [big, -big, big / 2, 3.0, torch.inf]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_average_does_not_overflow(dtype):
    limits = torch.iinfo(dtype)
    tensor = torch.tensor([limits.max, limits.min, -(dist.get_rank() ** 2)], dtype=dtype)
    dist.all_reduce(tensor, ReduceOp.AVG)
    assert tensor.tolist() == [limits.max, limits.min, -1]


def test_half_precision_is_rounded_once():
    # Added one at a time in bfloat16, both ones would vanish.
    tensor = torch.tensor([256.0 if dist.get_rank() == 0 else 1.0], dtype=torch.bfloat16)
    dist.all_reduce(tensor)
    assert tensor.item() == 258


@pytest.mark.parametrize("operation", ["MIN", "MAX"])
def test_nan_wins_from_any_rank(operation):
    tensor = torch.ones(4)
    tensor[dist.get_rank()] = torch.nan
    dist.all_reduce(tensor, getattr(ReduceOp, operation))
    assert tensor.isnan().tolist() == [True, True, True, False]


def test_complex_product():
    tensor = torch.tensor([1j, 1 + 1j]) * (dist.get_rank() + 1)
    dist.group.WORLD.allreduce([tensor], ReduceOp.PRODUCT).wait()
    assert tensor.tolist() == [-6j, -12 + 12j]


@lengths
def test_premultiplied_sum_uses_each_ranks_factor(length):
    op = dist._make_nccl_premul_sum(2.0 ** dist.get_rank())
    tensor, part = ramp(3 * length), torch.empty(length)
    reduce_scatter_single(part, tensor, op)
    dist.all_reduce(tensor, op)
    assert_same(tensor, (1 + 2 * 2 + 4 * 3) * ramp(3 * length, 0))
    assert_same(part, tensor.chunk(3)[dist.get_rank()])


@lengths
@pytest.mark.parametrize("where", ["own part", "first part", "across parts"])
def test_input_and_output_may_share_memory(length, where):
    rank = dist.get_rank()
    start = {"own part": rank * length, "first part": 0, "across parts": length // 2}[where]

    whole = torch.zeros(3 * length)
    all_gather_single(whole, whole[start : start + length].copy_(ramp(length)))
    assert_same(whole, torch.cat([ramp(length, other) for other in range(3)]))

    whole = ramp(3 * length)
    reduce_scatter_single(whole[start : start + length], whole)
    assert_same(whole[start : start + length], 6 * ramp(3 * length, 0).chunk(3)[rank])


@lengths
def test_all_to_all_in_place(length):
    tensor = ramp(3 * length)
    dist.all_to_all_single(tensor, tensor)
    parts = [ramp(3 * length, other).chunk(3)[dist.get_rank()] for other in range(3)]
    assert_same(tensor, torch.cat(parts))


def test_a_view_changes_only_its_own_elements():
    matrix = ramp(12).view(4, 3)
    expected = matrix.clone()
    expected[:, 1] = 6 * ramp(12, 0)[1::3]
    dist.all_reduce(matrix[:, 1])
    assert_same(matrix, expected)


def test_expanded_input():
    output = torch.empty(12)
    all_gather_single(output, torch.tensor([dist.get_rank() + 1.0]).expand(4))
    assert output.tolist() == [1] * 4 + [2] * 4 + [3] * 4


def complex_pair():
    return torch.tensor([1 + 2j, 3 + 4j]) * (dist.get_rank() + 1)


@pytest.mark.parametrize("backend", ["mpi", "gloo"])
def test_negated_input_on_our_backend_and_beside_it(backend):
    outputs = list(torch.empty(3, 2))
    dist.all_gather(outputs, complex_pair().conj().imag, dist.new_group(backend=backend))
    assert torch.cat(outputs).tolist() == [-2, -4, -4, -8, -6, -12]


def test_conjugated_and_negated_outputs():
    pair = complex_pair()
    dist.all_reduce(pair.conj().imag, ReduceOp.MAX)
    assert torch.equal(pair, torch.complex(complex_pair().real, torch.tensor([2.0, 4.0])))
    conjugate = complex_pair().conj()
    dist.group.WORLD.allreduce([conjugate]).wait()
    assert conjugate.resolve_conj().tolist() == [6 - 12j, 18 - 24j]


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("kind", ["parameter", "inference"])
def test_tensors_that_autograd_protects_are_written_in_place(kind, async_op):
    with torch.inference_mode(kind == "inference"):
        tensor = ramp(6).view(2, 3).t().detach().requires_grad_(kind == "parameter")
    if work := dist.all_reduce(tensor, async_op=async_op):
        work.get_future().wait()
    assert_same(tensor.detach(), 6 * ramp(6, 0).view(2, 3).t())


@pytest.mark.parametrize("async_ops", [False, True])
def test_coalesced_collectives(async_ops):
    rank, sizes = dist.get_rank(), [3, 0, 300_000]

    def coalesce(collective, *argument_lists):
        with dist._coalescing_manager(async_ops=async_ops) as manager:
            for arguments in zip(*argument_lists, strict=True):
                collective(*arguments)
        manager.wait()

    tensors = [*map(ramp, sizes)]
    coalesce(dist.all_reduce, tensors)
    assert_all_same(tensors, [6 * ramp(size, 0) for size in sizes])

    outputs = [torch.empty(3 * size) for size in sizes]
    coalesce(all_gather_single, outputs, map(ramp, sizes))
    assert_all_same(outputs, [torch.cat([ramp(size, r) for r in range(3)]) for size in sizes])

    outputs = [torch.empty(size // 3) for size in sizes]
    coalesce(reduce_scatter_single, outputs, map(ramp, sizes))
    assert_all_same(outputs, [6 * ramp(size, 0).view(3, size // 3)[rank] for size in sizes])


def test_coalesced_all_gather_into_lists():
    outputs = [[torch.empty(2), torch.empty(5)] for _ in range(3)]
    dist.group.WORLD.allgather_coalesced(outputs, [ramp(2), ramp(5)]).wait()
    for rank, pair in enumerate(outputs):
        assert_all_same(pair, [ramp(2, rank), ramp(5, rank)])


def test_one_handle_for_mixed_operations():
    first, second = ramp(4), ramp(300_000)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.broadcast(first, 1, async_op=True)
        dist.broadcast(second, 2, async_op=True)
    manager.wait()
    assert_all_same([first, second], [ramp(4, 1), ramp(300_000, 2)])


def test_gather_into_one_tensor():
    if not hasattr(dist, "gather_single"):
        pytest.skip("dist.gather_single came with PyTorch 2.14")
    output = torch.empty(12) if dist.get_rank() == 1 else None
    dist.gather_single(ramp(4), output, dst=1)
    if output is not None:
        assert_same(output, torch.cat([ramp(4, rank) for rank in range(3)]))


@pytest.mark.parametrize(("operation", "divisor"), [("SUM", 1), ("AVG", 3)])
def test_sparse_all_reduce(operation, divisor):
    def sparse(rank):
        rows = torch.tensor([[[4, 0, 4], [], [0, 2]][rank]], dtype=torch.int64)
        return torch.sparse_coo_tensor(rows, 3 * ramp(2 * rows.numel(), rank).view(-1, 2), (6, 2))

    tensor = sparse(dist.get_rank())
    dist.all_reduce(tensor, getattr(ReduceOp, operation))
    assert tensor.is_sparse
    assert_same(tensor.to_dense(), sum(sparse(rank).to_dense() for rank in range(3)) / divisor)


def test_object_collectives():
    rank = dist.get_rank()
    objects = [{"rank": other, "text": "x" * 5000 * other} for other in range(3)]
    gathered = [None] * 3
    dist.all_gather_object(gathered, objects[rank])
    assert gathered == objects

    gathered = [None] * 3 if rank == 1 else None
    dist.gather_object(objects[rank], gathered, dst=1)
    assert gathered == (objects if rank == 1 else None)

    box = [objects[rank]]
    dist.broadcast_object_list(box, src=2)
    assert box == [objects[2]]
    dist.scatter_object_list(box, objects if rank == 0 else None, src=0)
    assert box == [objects[rank]]

    if rank == 2:
        dist.send_object_list(box, dst=0)
    if rank == 0:
        dist.recv_object_list(box, src=2)
        assert box == [objects[2]]


def test_functional_collectives():
    world, rank, total = dist.group.WORLD, dist.get_rank(), 6 * ramp(6, 0)
    everyone = [ramp(6, other) for other in range(3)]
    results_and_expected = [
        (functional.all_reduce(ramp(6), "avg", world), total / 3),
        (functional.all_reduce_coalesced([ramp(2), ramp(6)], "sum", world)[1], total),
        (functional.broadcast(ramp(6), 1, world), everyone[1]),
        (functional.all_gather_tensor(ramp(6), 0, world), torch.cat(everyone)),
        (functional.reduce_scatter_tensor(ramp(6), "sum", 0, world), total.chunk(3)[rank]),
        (
            functional.all_to_all_single(ramp(6), None, None, world),
            torch.cat([tensor.chunk(3)[rank] for tensor in everyone]),
        ),
    ]
    for result, expected in results_and_expected:
        assert result.tolist() == expected.tolist()


def test_asynchronous_calls_return_before_the_peers_arrive_and_run_in_order():
    rank, side = dist.get_rank(), dist.new_group()
    tensor = ramp(8)
    if rank != 0:
        dist.barrier(side)
    first = dist.all_reduce(tensor, async_op=True)
    second = dist.all_reduce(tensor, async_op=True)
    future = second.get_future()
    if rank == 0:
        assert not (first.is_completed() or future.done())
        with pytest.raises(RuntimeError, match="all_reduce is still under way"):
            first.wait(timedelta(milliseconds=50))
        dist.barrier(side)
    dist.barrier()
    assert first.is_completed()
    second.wait()
    assert_same(future.value()[0], 18 * ramp(8, 0))


def test_a_callback_may_wait_for_another_collective():
    side = dist.new_group()
    if dist.get_rank() != 0:
        dist.barrier(side)  # So that on rank 0 the callback runs on the worker.

    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(ramp(4), async_op=True).get_future().then(reduce_again)
    if dist.get_rank() == 0:
        dist.barrier(side)
    assert_same(future.wait(), 18 * ramp(4, 0))


def test_a_dropped_handle_still_reduces():
    tensor = ramp(300_000)
    dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(ramp(300_000), async_op=True)
    dist.barrier()
    assert_same(tensor, 6 * ramp(300_000, 0))


def test_threads_use_their_own_groups_at_once():
    tensors = [ramp(100_000) for _ in range(3)]

    def reduce_often(tensor, group):
        for _ in range(20):
            dist.all_reduce(tensor, ReduceOp.MAX, group)

    threads = [threading.Thread(target=reduce_often, args=(t, dist.new_group())) for t in tensors]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_all_same(tensors, 3 * [ramp(100_000, 2)])


def test_collectives_appear_in_the_profiler():
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
        dist.broadcast(torch.ones(7), 0, async_op=True).wait()
    ours = {e.name: e.input_shapes for e in profile.events() if e.name.startswith("mpi:")}
    assert ours == {"mpi:all_reduce": [[2, 3]], "mpi:broadcast": [[7]]}
