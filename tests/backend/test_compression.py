"""PYTORCH_MPI_COMPRESSION: the values that arrive, and the bytes that the kernel sends."""

import os
import re

import pytest
import torch.distributed as dist
from networks import run_on_hosts

HELPERS = """
    import random_cases
    from random_cases import all_gather_single, raw, reduce_scatter_single, reduced

    def group_with(setting):
        os.environ["PYTORCH_MPI_COMPRESSION"] = setting
        return dist.new_group()

    def sent_by(call):
        def count():
            dist.barrier()
            (line,) = (line for line in open("/proc/net/dev") if "lan:" in line)
            dist.barrier()
            return int(line.split()[9])
        before = count()
        call()
        total = torch.tensor(count() - before)
        dist.all_reduce(total)
        return int(total)

    def normal(seed, length, dtype=torch.float32):
        return torch.randn(length, generator=torch.Generator().manual_seed(seed)).to(dtype)

    dist.init_process_group("mpi")
    rank, size = dist.get_rank(), dist.get_world_size()
"""


@pytest.mark.ranks(2)
def test_the_members_of_a_group_must_agree():
    os.environ["PYTORCH_MPI_COMPRESSION"] = ["off", "int8"][dist.get_rank()]
    try:
        with pytest.raises(RuntimeError, match="COMPRESSION is off on rank 0 but int8 on rank 1"):
            dist.new_group()
    finally:
        del os.environ["PYTORCH_MPI_COMPRESSION"]
    dist.barrier(dist.new_group())


@pytest.mark.slow
def test_a_slow_link_gets_fewer_bytes_and_the_same_bits_by_default(tmp_path):
    source = """
    plain = group_with("off")
    values = normal(rank, 1 << 19, torch.bfloat16)
    # NaNs with payloads, denormals, infinities and a negative zero.
    special = torch.tensor([0x7FA1, -0x3F, 1, -0x7FFF, 0x7F80, -0x80, -0x8000], dtype=torch.int16)
    values.view(torch.int16)[rank :: 1 << 16][: len(special)] = special

    def pass_on(tensor, group):
        dist.recv(tensor, 0, group) if rank else dist.send(tensor, 1, group)

    calls = {
        "all_reduce": lambda out, group: dist.all_reduce(out, group=group),
        "reduce": lambda out, group: dist.reduce(out, 1, group=group),
        "broadcast": lambda out, group: dist.broadcast(out, 1, group),
        "all_gather": lambda out, group: all_gather_single(out, values.chunk(2)[0], group),
        "all_to_all": lambda out, group: dist.all_to_all_single(out, values, group=group),
        "reduce_scatter": lambda out, group: reduce_scatter_single(
            out.chunk(2)[0], values, group=group
        ),
        "send": pass_on,
    }
    for name, call in calls.items():
        coded, expected = values.clone(), values.clone()
        ratio = sent_by(lambda: call(expected, plain)) / sent_by(lambda: call(coded, None))
        say(name, raw(coded).equal(raw(expected)), ratio)
    """
    outcome = run_on_hosts(tmp_path, HELPERS + source, "12", RATE="200mbit", PYTORCH_MPI_LOG=1)
    assert len(outcome.lines) == 14
    for line in outcome.lines:
        # A normal value's exponent has 2.55 bits of entropy.
        assert line.split()[1] == "True"
        assert float(line.split()[2]) == pytest.approx(16 / 10.55, rel=0.05), line
    logged = re.findall(r"rank 0: broadcast of 2 ranks: .* compression: (\w+)", outcome.stderr)
    assert logged == ["none", "lossless"]


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["12", "1213"])
def test_lossy_sums_are_close_and_alike_on_all_ranks(tmp_path, hosts):
    source = """
    plain, groups = group_with("off"), {name: group_with(name) for name in ("bfloat16", "int8")}
    length = 1_200_012
    for setting, dtype, operation, bound, shrinkage in [
        ("bfloat16", torch.float32, "SUM", 0.004, 2),
        ("int8", torch.float32, "AVG", 0.016, 3),
        ("int8", torch.bfloat16, "SUM", 0.016, 1.7),
        ("int8", torch.float16, "SUM", 0.016, 1.7),
    ]:
        op, group = getattr(dist.ReduceOp, operation), groups[setting]
        inputs = [normal(seed, length, dtype) for seed in range(size)]
        inputs[0][5], inputs[1][6], inputs[1][7] = torch.inf, -torch.inf, torch.nan
        exact = reduced(inputs, operation)

        def check(result, expected):
            finite = expected.isfinite()
            assert result.isfinite().equal(finite)
            assert result[~finite].nan_to_num().equal(expected[~finite].nan_to_num())
            result, expected = result[finite].double(), expected[finite].double()
            assert bound / 20 < (result - expected).norm() / expected.norm() < bound

        tensor, spare = inputs[rank].clone(), inputs[rank].clone()
        coded = sent_by(lambda: dist.all_reduce(tensor, op, group))
        # In float32, a plain sum of several ranks on one host could take another schedule.
        uncoded = sent_by(lambda: dist.all_reduce(spare, dist.ReduceOp.AVG, plain))
        assert uncoded > shrinkage * coded, (setting, dtype, uncoded / coded)
        check(tensor, exact)
        first = tensor.clone()
        dist.broadcast(first, 0, group)
        assert raw(first).equal(raw(tensor))

        share = torch.empty(length // size, dtype=dtype)
        reduce_scatter_single(share, inputs[rank], op, group)
        check(share, exact.chunk(size)[rank])
        dist.reduce(inputs[rank], size - 1, op, group)
        if rank == size - 1:
            check(inputs[rank], exact)

    for dtype, operation, length in [
        (torch.float32, "SUM", 60_000),
        (torch.float32, "MAX", 300_000),
        (torch.float64, "SUM", 300_000),
        (torch.int32, "SUM", 300_000),
    ]:
        inputs = [(normal(seed, length) * 1e6).to(dtype) for seed in range(size)]
        exact = reduced(inputs, operation)
        dist.all_reduce(inputs[rank], getattr(dist.ReduceOp, operation), groups["int8"])
        assert inputs[rank].equal(exact), (dtype, operation)
    say("checked")
    """
    assert run_on_hosts(tmp_path, HELPERS + source, hosts).lines == ["checked"] * len(hosts)


@pytest.mark.extended
def test_a_lossy_sum_overflows_just_where_an_exact_one_does(tmp_path):
    source = """
    import random
    plain, groups = group_with("off"), {name: group_with(name) for name in ("bfloat16", "int8")}
    length = size * 66_000

    def outcomes(tensor, op, group):
        total, at_root, share = tensor.clone(), tensor.clone(), tensor.new_empty(length // size)
        dist.all_reduce(total, op, group)
        dist.reduce(at_root, 1, op, group)
        reduce_scatter_single(share, tensor, op, group)
        return torch.cat([total, at_root, share])

    def compare(terms, dtype, op, setting):
        tensor = normal(rank, length, dtype)
        # Far apart, so that each is the largest in its block.
        tensor[:: length // len(terms)][: len(terms)] = torch.tensor(terms, dtype=torch.float64)
        lossy, exact = outcomes(tensor, op, groups[setting]), outcomes(tensor, op, plain)
        for kind in (torch.isposinf, torch.isneginf, torch.isnan):
            assert kind(lossy).equal(kind(exact)), (terms, dtype, setting, kind.__name__)
        return not exact.isfinite().all(), not raw(lossy).equal(raw(exact))

    SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG
    for terms, overflows in [
        ([21872, 21872, 21872], True),
        ([33056, 32416, 0], False),
        ([65504, 16, 0], True),
        ([65504, 15.99, 0], False),
    ]:
        assert compare([terms[rank]], torch.float16, SUM, "int8")[0] == overflows, terms
    # A sum that is safe still travels with loss, also beside an infinity.
    assert compare([20000, torch.inf], torch.float16, SUM, "int8") == (True, True)

    kinds = [(torch.float32, "bfloat16"), (torch.float32, "int8")]
    kinds += [(torch.bfloat16, "int8"), (torch.float16, "int8")]
    ops = [(SUM, 1), (AVG, 1), (dist._make_nccl_premul_sum(2.0), 2)]
    draw, overflowed = random.Random(1), 0
    for dtype, setting in kinds:
        for op, factor in ops:
            # Sums within 1% of the largest value, in shares of any proportion.
            largest, terms = torch.finfo(dtype).max, []
            for _ in range(200):
                weights = [draw.random() ** draw.choice([1, 8]) for _ in range(size)]
                total = draw.choice([-1, 1]) * draw.uniform(0.99, 1.01) * largest
                term = total * weights[rank] / sum(weights)
                terms.append(max(-largest, min(term, largest)) / factor)
            overflowed += compare(terms, dtype, op, setting)[0]
    say(overflowed)
    """
    # All but the averages.
    assert run_on_hosts(tmp_path, HELPERS + source, "123").lines == ["8"] * 3
