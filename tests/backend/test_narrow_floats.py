"""The backend converts narrow floating-point types itself, and must round as PyTorch does."""

import pytest
import torch
import torch.distributed as dist

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
OPERATIONS = {"SUM": torch.add, "PRODUCT": torch.mul, "AVG": lambda a, b: (a + b) / 2}

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("operation", OPERATIONS)]


def check(terms, operation):
    expected = OPERATIONS[operation](*terms.float()).to(terms.dtype)
    result = terms[dist.get_rank()].clone()
    dist.all_reduce(result, getattr(dist.ReduceOp, operation))
    is_number = ~expected.float().isnan()
    assert torch.equal(~result.float().isnan(), is_number)
    bits = torch.uint8 if terms.itemsize == 1 else torch.int16
    assert torch.equal(result.view(bits)[is_number], expected.view(bits)[is_number])


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_pair_of_float8_values(operation, dtype):
    codes = torch.arange(256).to(torch.uint8)
    check(torch.cartesian_prod(codes, codes).T.contiguous().view(dtype), operation)


def test_float16_values_that_fill_no_vector(operation):
    random = torch.Generator().manual_seed(0)
    codes = torch.randint(-(1 << 15), 1 << 15, (1000, 2, 3), generator=random, dtype=torch.int16)
    for terms in codes.view(torch.float16):
        check(terms, operation)
