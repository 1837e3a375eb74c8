"""Every operation, type, shape and layout, on one to five ranks, against single-process torch."""

import functools
import itertools

import pytest
import random_cases
import torch
import torch.distributed as dist
from paths import group_as_between_machines
from random_cases import assert_same

each_collective = pytest.mark.parametrize("collective", random_cases.EVERY)


@functools.cache
def groups():
    """Of a group of each size, with and without shared memory, return those with this rank."""
    members = [[1, 4], [0, 2, 3], [0, 1, 2, 4], [0, 1, 2, 3, 4]]
    made = [([3], dist.new_group([3]))]
    made += [(ranks, dist.new_group(ranks)) for ranks in members]
    made += [(ranks, group_as_between_machines(ranks)) for ranks in members]
    return [group for ranks, group in made if dist.get_rank() in ranks]


@each_collective
@pytest.mark.ranks(5)
def test_agrees_with_one_process(collective):
    for group in groups():
        random_cases.check(collective, group, count=25, most_elements=200_000)


@each_collective
@pytest.mark.ranks(5, PYTORCH_MPI_CHUNK_BYTES=100)
@pytest.mark.extended
def test_agrees_with_one_process_in_tiny_chunks(collective):
    for group in groups():
        random_cases.check(collective, group, count=40, most_elements=400)


@pytest.mark.parametrize("dtype", random_cases.DTYPES, ids=str)
@pytest.mark.ranks(5)
def test_every_operation_of_a_type_matches_torch(dtype):
    for group in groups():
        for operation in random_cases.operations_for(dtype):
            case = random_cases.Case(f"{dtype} {operation}", group, "cpu", 1)
            case.dtype = dtype
            inputs = case.for_each_rank((1237,))
            tensor = inputs[case.rank].clone()
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), group)
            assert_same(tensor, random_cases.reduced(inputs, operation))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.ranks(5)
def test_every_half_precision_value_is_added_and_rounded_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    shuffled = values[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    # Neighbours make ties, and strangers everything else. Two ranks have a kernel of their own.
    for group, terms in itertools.product(groups(), (values, shuffled)):
        inputs = [terms.roll(37 * rank)[1:] for rank in range(group.size())]
        tensor = inputs[group.rank()].clone()
        dist.all_reduce(tensor, group=group)
        assert_same(tensor, random_cases.reduced(inputs, "SUM"))
