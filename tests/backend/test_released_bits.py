"""Reductions give the bits that the first release gave.

released_bits.json has a digest for each type and number of ranks. `mpirun -n 5 python
test_released_bits.py` prints those of the backend that is installed.
"""

import functools
import hashlib
import itertools
import json
import random

import jobs
import pytest
import torch
import torch.distributed as dist
from paths import group_as_between_machines
from random_cases import COMPLEX, FLOATS, operations_for, raw, reduce_scatter_single

DTYPES = [*FLOATS, *COMPLEX]
SIZES = (2, 3, 5)


@functools.cache
def own_values():
    """Python's generator, because PyTorch's may change with its version."""
    draw = random.Random(dist.get_rank()).uniform
    return torch.tensor([draw(-2, 2) for _ in range(600_060)], dtype=torch.float64)


def digest(dtype, group):
    values = own_values()
    if dtype in COMPLEX:
        values = torch.view_as_complex(values.view(-1, 2))
    elif dtype.itemsize < 4:
        values = values.float()  # Before 2.16, PyTorch rounded twice like this by itself.
    values = values.to(dtype)
    results = hashlib.sha256()
    # One step, two steps, and several pieces.
    for name, length in itertools.product(operations_for(dtype), (30, 30_000, len(values))):
        op, tensor = getattr(dist.ReduceOp, name), values[:length]
        everywhere, at_root = tensor.clone(), tensor.clone()
        share = tensor.new_empty(length // group.size())
        dist.all_reduce(everywhere, op, group)
        dist.reduce(at_root, 1, op, group)
        reduce_scatter_single(share, tensor, op, group)
        for result in (everywhere, at_root, share):
            results.update(raw(result).numpy())
    of_all = [None] * group.size()
    dist.all_gather_object(of_all, results.digest(), group)
    return hashlib.sha256(b"".join(of_all)).hexdigest()[:16]


@pytest.mark.ranks(5)
@pytest.mark.extended
@pytest.mark.parametrize("size", SIZES)
def test_reductions_give_the_released_bits(size):
    released = json.loads((jobs.HERE / "released_bits.json").read_text())[str(size)]
    for group in (dist.new_group(range(size)), group_as_between_machines(range(size))):
        if dist.get_rank() < size:
            assert {str(dtype): digest(dtype, group) for dtype in DTYPES} == released


def main():
    dist.init_process_group("mpi")
    digests = {}
    for size in SIZES:
        group = dist.new_group(range(size))
        if dist.get_rank() < size:
            digests[size] = {str(dtype): digest(dtype, group) for dtype in DTYPES}
    if dist.get_rank() == 0:
        print(json.dumps(digests, indent=2))


if __name__ == "__main__":
    main()
