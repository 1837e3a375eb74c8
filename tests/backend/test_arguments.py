"""A wrong argument raises before anything is sent, and the group stays usable."""

import pytest
import random_cases
import torch
import torch.distributed as dist
from random_cases import all_gather_single, reduce_scatter_single
from torch import ones
from torch.distributed import ReduceOp


def freed():
    tensor = ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


WRONG_CALLS = {
    "BAND is not defined for float32": lambda: dist.all_reduce(ones(2), ReduceOp.BAND),
    "AVG is not defined for bool": lambda: dist.all_reduce(ones(2).bool(), ReduceOp.AVG),
    "cannot write to an expanded tensor": lambda: dist.all_reduce(ones(1).expand(4)),
    "has no memory": lambda: dist.all_reduce(freed()),
    "sparse tensor takes SUM": lambda: dist.all_reduce(ones(2).to_sparse(), ReduceOp.MAX),
    "one tensor for each process": lambda: dist.group.WORLD.allreduce([ones(1), ones(1)]),
    "invalid root rank 3": lambda: dist.broadcast(ones(2), 3),
    "invalid root rank -1": lambda: dist.reduce(ones(2), -1),
    "invalid destination rank 7": lambda: dist.send(ones(2), 7),
    "invalid source rank -1": lambda: dist.recv(ones(2), -1),
    "each of the 3 ranks, but has 2": lambda: dist.all_gather([ones(2), ones(2)], ones(2)),
    "has 3 elements but needs 2": lambda: dist.all_gather(list(ones(3, 3)), ones(2)),
    "output has 5 elements but needs 6": lambda: all_gather_single(ones(5), ones(2)),
    "got float32 and int32": lambda: all_gather_single(ones(6).int(), ones(2)),
    "got float32 and complex64": lambda: dist.group.WORLD._allgather_base(
        ones(6).cfloat(), ones(2)
    ),
    "MAX is not defined for complex64": lambda: dist.group.WORLD.allreduce(
        [ones(2).cfloat()], ReduceOp.MAX
    ),
    "input has 7 elements but needs 6": lambda: reduce_scatter_single(ones(2), ones(7)),
    "each of the 3 ranks, but has 1": lambda: dist.gather(ones(2), [ones(2)], dist.get_rank()),
    "each of the 3 ranks, but has 4": lambda: dist.scatter(ones(2), [*ones(4, 2)], dist.get_rank()),
    "do not divide equally": lambda: dist.all_to_all_single(ones(4), ones(4)),
    "add up to the 3 rows": lambda: dist.all_to_all_single(ones(3), ones(3), None, [1, 1, 2]),
    "must be non-negative": lambda: dist.all_to_all_single(ones(3), ones(3), [1, 3, -1], None),
    "needs a first dimension": lambda: dist.all_to_all_single(ones(()), ones(())),
    "own part has 4 bytes": lambda: dist.all_to_all_single(ones(6), ones(3)),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("message", WRONG_CALLS)
def test_wrong_call_raises_and_leaves_the_group_usable(message):
    # On one rank only: had it sent anything, the next collective would go wrong.
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match=message):
            WRONG_CALLS[message]()
    tensor = torch.tensor([dist.get_rank(), 10.0])
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3, 30]


def odd_one(usual, odd):
    return odd if dist.get_rank() == 1 else usual


MISMATCHES = {
    "collective": (
        lambda: odd_one(dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0))(ones(2)),
        ["ranks 0, 2 called all_reduce(float32[2], SUM)", "rank 1 called broadcast(float32[2]"],
    ),
    "shape": (
        lambda: dist.all_reduce(ones(odd_one((2, 3), (3, 2)))),
        ["ranks 0, 2 called all_reduce(float32[2, 3]", "rank 1 called all_reduce(float32[3, 2]"],
    ),
    "type": (
        lambda: all_gather_single(*(ones(n).to(odd_one(torch.half, torch.short)) for n in (3, 1))),
        ["ranks 0, 2 called all_gather(float16[1])", "rank 1 called all_gather(int16[1])"],
    ),
    "operation": (
        lambda: dist.all_reduce(ones(1), odd_one(ReduceOp.MIN, ReduceOp.MAX)),
        ["rank 1 called all_reduce(float32[1], MAX)"],
    ),
    "root": (
        lambda: dist.broadcast(ones(1), odd_one(0, 2)),
        ["rank 1 called broadcast(float32[1], root 2)"],
    ),
    "splits": (
        lambda: dist.all_to_all_single(ones(3), ones(3), None, odd_one(None, [2, 1, 0])),
        ["rank 1 sends 8 bytes to rank 0, which expects 4"],
    ),
}


@pytest.mark.ranks(3, TORCH_DISTRIBUTED_DEBUG="DETAIL")
@pytest.mark.parametrize("difference", MISMATCHES)
def test_debug_detail_names_the_ranks_that_disagree(difference):
    call, phrases = MISMATCHES[difference]
    with pytest.raises(RuntimeError, match="the ranks disagree") as caught:
        call()
    for phrase in phrases:
        assert phrase in str(caught.value), caught.value


@pytest.mark.ranks(3, TORCH_DISTRIBUTED_DEBUG="DETAIL")
def test_debug_detail_accepts_every_correct_call():
    for collective in random_cases.EVERY:
        random_cases.check(collective, dist.group.WORLD, count=8, most_elements=50)
