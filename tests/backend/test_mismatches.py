"""Ranks whose calls differ get an error that names both, with no debugging setting."""

import contextlib
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from paths import on_each_path
from random_cases import all_gather_single

pytestmark = on_each_path(3)
each_size = pytest.mark.parametrize("size", [2, 3])

# A whole number of pieces on either path.
PIECES = 1 << 18


def group_of(size):
    """Return the group, or None, and whether this is the rank that differs."""
    dist.barrier()
    group = dist.new_group(range(size), timeout=timedelta(seconds=20))
    return group if dist.get_rank() < size else None, dist.get_rank() == size - 1


def raises_naming(usual, odd, size):
    lines = rf"  rank \d called {re.escape(usual)}\n  rank {size - 1} called {re.escape(odd)}\n"
    return pytest.raises(dist.DistBackendError, match=f"the ranks' calls differ:\n{lines}")


def all_reduce(length=4, dtype=torch.float16, op="SUM"):
    def call(group):
        # dist.all_reduce would refuse a complex product.
        group.allreduce([torch.ones(length, dtype=dtype)], getattr(dist.ReduceOp, op)).wait()

    name = str(dtype).removeprefix("torch.")
    return call, f"all_reduce({length * dtype.itemsize} bytes of {name}, {op})"


def all_gather(length):
    def call(group):
        all_gather_single(torch.ones(group.size() * length), torch.ones(length), group=group)

    return call, f"all_gather({4 * length} bytes of float32)"


DIFFERENCES = {
    "type": (all_reduce(), all_reduce(dtype=torch.bfloat16)),
    "type of a large tensor": (all_reduce(PIECES), all_reduce(PIECES, torch.bfloat16)),
    "operation": (all_reduce(), all_reduce(op="MAX")),
    "complex product": (
        all_reduce(4, torch.float32, "PRODUCT"),
        all_reduce(2, torch.complex64, "PRODUCT"),
    ),
    "one element": (all_reduce(), all_reduce(5)),
    "whole pieces": (all_reduce(6 * PIECES), all_reduce(12 * PIECES)),
    "whole pieces gathered": (all_gather(2 * PIECES), all_gather(PIECES)),
    "nothing": (all_gather(3), all_gather(0)),
    "collective": (all_gather(2), all_reduce()),
    "barrier": (all_reduce(), (dist.barrier, "barrier()")),
}


@each_size
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_every_rank_raises(path, size, difference):
    (usual, usual_text), (odd, odd_text) = DIFFERENCES[difference]
    group, is_odd = group_of(size)
    if group:
        with raises_naming(usual_text, odd_text, size):
            (odd if is_odd else usual)(group)


@each_size
def test_a_small_asynchronous_call_that_finds_the_difference_raises_when_awaited(path, size):
    group, is_odd = group_of(size)
    if not group:
        return
    time.sleep(0.1 * is_odd)  # The others' messages are there when it starts.
    op = dist.ReduceOp.MAX if is_odd else dist.ReduceOp.SUM
    work = dist.all_reduce(torch.ones(1), op, group, async_op=True)
    texts = [f"all_reduce(4 bytes of float32, {name})" for name in ("SUM", "MAX")]
    with raises_naming(*texts, size):
        work.wait()
    with pytest.raises(dist.DistBackendError, match="an earlier call"):
        dist.all_reduce(torch.ones(1), group=group)


@each_size
def test_a_rank_that_expects_another_root_raises(path, size):
    group, is_odd = group_of(size)
    if not group:
        return
    # No rank takes itself for the root, so none merely sends.
    root = 0 if is_odd else size - 1
    texts = [f"broadcast(8 bytes of float32, root {each})" for each in (size - 1, 0)]
    with raises_naming(*texts, size):
        dist.broadcast(torch.ones(2), root, group)


@pytest.mark.parametrize("collective", ["broadcast", "all_gather"])
def test_a_longer_tensor_of_a_peer_is_not_written_past_ours(path, collective):
    group, is_short = group_of(2)
    if not group:
        return
    length = 20_000 if is_short else 120_000
    memory = torch.full((400_000,), float(is_short))
    used = length * (1 if collective == "broadcast" else 2)
    try:
        if collective == "broadcast":
            dist.broadcast(memory[:used], 0, group)
        else:
            all_gather_single(memory[:used], torch.zeros(length), group=group)
        error = ""
    except dist.DistBackendError as raised:
        error = str(raised)
    assert memory[used:].eq(is_short).all()
    if error or is_short or collective == "all_gather":
        assert f"rank 0 called {collective}(480000 bytes of float32" in error
        assert f"rank 1 called {collective}(80000 bytes of float32" in error


def test_splits_that_do_not_fit_never_deliver_stale_bytes(path):
    group, is_odd = group_of(2)
    if not group:
        return
    splits = ([0, 0], [99, 0]) if is_odd else ([0, 99], [0, 99])
    usual = "all_to_all(396 bytes of float32)"
    odd = "all_to_all(396 bytes to rank 0 and 0 from it, of float32)"
    with raises_naming(usual, odd, 2):
        dist.all_to_all_single(torch.ones(sum(splits[0])), torch.ones(99), *splits, group)


@pytest.mark.parametrize("length", [4, PIECES])
def test_a_message_of_another_type_is_refused_unless_one_side_has_plain_bytes(path, length):
    group, is_receiver = group_of(2)
    if not group:
        return
    tensor = torch.ones(length, dtype=torch.float16)
    refused = pytest.raises(RuntimeError, match="of float16, and the receiving tensor of bfloat16")
    if is_receiver:
        with refused:
            dist.recv(tensor.bfloat16(), 0, group)
        dist.recv(tensor.zero_().view(torch.uint8), 0, group)
        assert tensor.eq(1).all()
    else:
        with refused if length == PIECES else contextlib.nullcontext():
            dist.send(tensor, 1, group)
        dist.send(tensor, 1, group)
