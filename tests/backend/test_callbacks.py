"""Collectives that a future's callback starts run in the same order on every rank."""

import contextlib
import random
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from paths import impatient_group, on_each_path
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as default
from torch.distributed.algorithms.ddp_comm_hooks import (
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
)

pytestmark = on_each_path(3)


def power_sgd():
    return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)


def local_sgd():
    return post_localSGD_hook.PostLocalSGDState(None, dist.group.WORLD, 1000)


# Each has a function that makes its state.
HOOKS = {
    "allreduce": (default.allreduce_hook, lambda: None),
    "fp16": (default.fp16_compress_hook, lambda: None),
    "bf16": (default.bf16_compress_hook, lambda: None),
    "powerSGD": (powerSGD_hook.powerSGD_hook, power_sgd),
    "batched powerSGD": (powerSGD_hook.batched_powerSGD_hook, power_sgd),
    "powerSGD in fp16": (
        default.fp16_compress_wrapper(powerSGD_hook.powerSGD_hook),
        power_sgd,
    ),
    "post-local SGD": (post_localSGD_hook.post_localSGD_hook, local_sgd),
    "quantized by tensor": (quantization_hooks.quantization_pertensor_hook, lambda: None),
    "quantized by channel": (quantization_hooks.quantization_perchannel_hook, lambda: None),
}


def mending_the_batched_hook():
    """With any backend, it hands one matrix to a function that asserts a batch of them."""
    original = powerSGD_hook._orthogonalize

    def orthogonalize(matrices, *rest):
        original(matrices.view(-1, *matrices.shape[-2:]), *rest)

    return mock.patch.object(powerSGD_hook, "_orthogonalize", orthogonalize)


def flattened(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.mark.extended
@pytest.mark.parametrize("name", HOOKS)
def test_a_ddp_hook_gives_every_rank_the_same_gradients(path, name):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8 if name == "powerSGD" else 3)))
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    hook, make_state = HOOKS[name]
    wrapped.register_comm_hook(make_state(), hook)
    torch.manual_seed(dist.get_rank())
    for _ in range(8 if name == "powerSGD" else 3):
        model.zero_grad()
        batch = torch.randn(4, 512)
        exact = flattened(torch.autograd.grad(model(batch).square().sum(), model.parameters()))
        dist.all_reduce(exact, dist.ReduceOp.AVG)
        with mending_the_batched_hook():
            wrapped(batch).square().sum().backward()
        own = flattened(parameter.grad for parameter in model.parameters())
        first = own.clone()
        dist.broadcast(first, 0)
        assert own.isfinite().all()
        assert own.any()
        assert torch.equal(own, first)
        if "powerSGD" not in name:  # Its approximation has rank one.
            assert (own - exact).norm() < 0.25 * exact.norm()


@pytest.mark.parametrize("added", ["at once", "after later calls"])
def test_callbacks_keep_their_place_whichever_rank_is_late(path, added):
    """All calls have one shape, so a wrong order would show only in the sums."""
    delays = random.Random(dist.get_rank())

    def dawdle():
        time.sleep(delays.choice([0, 0, 0.002, 0.01]))

    def start(tensor):
        dawdle()
        return dist.all_reduce(tensor, async_op=True).get_future()

    def follow(future, tensors):
        for tensor in tensors:
            dawdle()
            future = future.then(lambda _, tensor=tensor: start(tensor).wait())
        return future

    for _ in range(15):
        tensors = torch.arange(12.0).view(4, 3, 1)
        if added == "at once":
            futures = [follow(start(first), rest) for first, *rest in tensors]
        else:
            futures = [start(first) for first, *_ in tensors]
            futures = [*map(follow, futures, tensors[:, 1:])]
        torch.futures.wait_all(futures)
        assert tensors.flatten().tolist() == [3 * index for index in range(12)]


def test_callbacks_keep_their_place_in_any_program(path):
    program, delays = random.Random(0), random.Random(dist.get_rank())
    tensors, futures, inner_futures = torch.arange(900.0).view(-1, 1), [], []
    unused = iter(tensors)

    def any_callback(depth=0):
        own = [next(unused) for _ in range(program.randrange(3))]
        earlier, kind = program.choice(futures[-5:]), program.choice(["plain", "waits", "adds"])
        inner = any_callback(depth + 1) if kind == "adds" and depth < 2 else None

        def callback(_):
            if kind == "waits":
                earlier.wait()
            if inner:
                inner_futures.append(earlier.then(inner))
            for tensor in own:
                dist.all_reduce(tensor)

        return callback

    for _ in range(300):
        time.sleep(delays.choice([0, 0, 0, 0, 0.003]))
        if not futures or program.random() < 0.4:
            futures.append(dist.all_reduce(next(unused), async_op=True).get_future())
        else:
            futures.append(program.choice(futures[-5:]).then(any_callback()))
    torch.futures.wait_all(futures)
    for future in inner_futures:
        future.wait()
    used = int(next(unused))
    assert tensors[:used].flatten().tolist() == [3 * index for index in range(used)]


@pytest.mark.parametrize("callback", ["adds another", "waits", "is on a combined future"])
def test_a_late_callback_comes_behind_the_calls_made_before_it(path, callback):
    """Rank 1 adds it when all futures are done, and the others when none is."""
    tensors = torch.tensor([[1.0], [10.0], [100.0], [1000.0]])

    def reduce_last(_):
        dist.all_reduce(tensors[3])

    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.3)
    first, second, third = (dist.all_reduce(t, async_op=True).get_future() for t in tensors[:3])
    if dist.get_rank() == 1:
        third.wait()
    if callback == "adds another":
        first.then(lambda _: second.then(reduce_last)).wait().wait()
    elif callback == "waits":
        first.then(lambda _: reduce_last(torch.futures.wait_all([second, third]))).wait()
    else:
        torch.futures.collect_all([first]).then(reduce_last).wait()
    assert tensors.flatten().tolist() == [3, 30, 300, 3000]


def test_callbacks_on_branches_of_a_future_run_in_the_order_of_adding(path):
    tensors = torch.tensor([[1.0], [10.0], [100.0]])
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.3)
    root = dist.barrier(async_op=True).get_future()
    if dist.get_rank() == 1:
        root.wait()
    first = root.then(lambda _: dist.all_reduce(tensors[0]))
    second = root.then(lambda _: dist.all_reduce(tensors[1]))
    third = first.then(lambda _: dist.all_reduce(tensors[2]))
    torch.futures.wait_all([second, third])
    assert tensors.flatten().tolist() == [3, 30, 300]


def after_the_others_have_called(late_rank):
    dist.barrier()
    if dist.get_rank() == late_rank:
        time.sleep(0.3)


@pytest.mark.parametrize("inner", ["calls", "makes no call"])
def test_a_callback_may_run_inside_an_earlier_one(path, inner):
    """The earlier one completes its future. Rank 1 adds each when its future is done."""
    tensors, promise = torch.tensor([10.0**power for power in range(5)]), torch.futures.Future()

    def start(index):
        future = dist.all_reduce(tensors[index], async_op=True).get_future()
        return future.wait() and future if dist.get_rank() == 1 else future

    def outer(_):
        promise.set_result(None)
        if inner == "makes no call":
            time.sleep(0.05)
            dist.all_reduce(tensors[4])

    after_the_others_have_called(1)
    futures = [start(0).then(outer), start(1).then(lambda _: dist.all_reduce(tensors[2]))]
    dist.all_reduce(tensors[3], async_op=True)
    futures.append(promise.then(lambda _: inner == "calls" and dist.all_reduce(tensors[4])))
    torch.futures.wait_all(futures)
    dist.barrier()
    assert tensors.tolist() == [3 * 10**power for power in range(5)]


def test_a_callback_that_is_stuck_holds_up_no_other_groups(path):
    groups, may_go_on = [dist.new_group() for _ in range(2)], threading.Event()
    after_the_others_have_called(1)
    first, second = (dist.barrier(group, async_op=True).get_future() for group in groups)
    if dist.get_rank() != 1:
        first = first.then(lambda _: may_go_on.wait(30))
        second = second.then(lambda _: may_go_on.set())
    assert first.wait() or dist.get_rank() == 1
    second.wait()


def test_a_callback_may_poll_the_future_of_its_own_call(path):
    tensor = torch.ones(1 << 16)

    def callback(_):
        future = dist.all_reduce(tensor, async_op=True).get_future()
        while not future.done():
            time.sleep(0.001)

    after_the_others_have_called(1)
    dist.barrier(async_op=True).get_future().then(callback).wait()
    assert tensor.unique().tolist() == [3]


def test_a_thread_that_waits_runs_no_callback_of_a_collective(path):
    """A signal's handler could raise there, and the callback's position would never be given up."""
    after_the_others_have_called(1)
    work = dist.barrier(async_op=True)
    future = work.get_future()
    is_added_in_time = not future.done() and dist.get_rank() != 1
    thread = future.then(lambda _: threading.get_ident())
    work.wait()
    assert thread.wait() != threading.get_ident() or not is_added_in_time


def test_a_chain_of_callbacks_may_be_longer_than_pythons_stack(path):
    tensor = torch.ones(1)
    after_the_others_have_called(1)
    future = dist.barrier(async_op=True).get_future()
    for _ in range(1100):
        future = future.then(lambda _: dist.all_reduce(tensor.fill_(1)))
    future.wait()
    assert tensor.item() == 3


@pytest.mark.parametrize("by", ["waiting", "polling"])
def test_a_callback_may_wait_for_a_receive_that_needs_a_later_collective(path, by):
    def callback(_):
        while by == "polling" and not receive.is_completed():
            time.sleep(0.001)
        receive.wait()

    received = torch.zeros(1)
    after_the_others_have_called(1)
    first, second = (dist.barrier(async_op=True) for _ in range(2))
    if dist.get_rank() == 0:
        receive = dist.irecv(received, 1)
        first.get_future().then(callback).wait()
        assert received.item() == 1
    second.wait()
    if dist.get_rank() == 1:
        dist.send(torch.ones(1), 0)


def test_callbacks_that_wait_do_not_each_take_a_thread(path):
    tensors, counts = torch.ones(200, 1), []

    def count_threads():
        return len(list(Path("/proc/self/task").iterdir()))

    def callback(done):
        dist.all_reduce(done.value()[0], async_op=True).get_future().wait()
        counts.append(count_threads())

    before = count_threads()
    after_the_others_have_called(1)
    futures = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors]
    torch.futures.wait_all([future.then(callback) for future in futures])
    assert tensors.unique().tolist() == [9]
    assert max(counts) < before + 10


def test_a_callback_may_wait_for_a_batch_that_ended_with_its_own_transfer(path):
    group, cpu, tensors = dist.group.WORLD, torch.device("cpu"), torch.zeros(2, 1)
    for _ in range(5):
        if dist.get_rank() == 0:
            future = group.recv([tensors[0]], 1, 0).get_future()
            group._start_coalescing(cpu)
            group.recv([tensors[1]], 1, 1)
            batch = group._end_coalescing(cpu)
            assert future.then(lambda _, batch=batch: batch.wait()).wait()
            assert tensors.flatten().tolist() == [1, 2]
        if dist.get_rank() == 1:
            time.sleep(0.05)
            for work in [dist.isend(torch.tensor([tag + 1.0]), 0, tag=tag) for tag in (0, 1)]:
                work.wait()


def test_a_late_callback_does_not_wait_for_later_calls(path):
    rank, group, tensor = dist.get_rank(), impatient_group([0, 1]), torch.ones(1)
    if rank == 0:
        first = dist.all_reduce(tensor, group=group, async_op=True)
        later = dist.barrier(group, async_op=True)
        dist.send(first.get_future().then(lambda done: 10 * done.value()[0]).wait(), 1, group)
        later.wait()
    if rank == 1:
        time.sleep(0.3)
        dist.all_reduce(tensor, group=group)
        dist.recv(tensor, 0, group)
        dist.barrier(group)
        assert tensor.item() == 20


@pytest.mark.parametrize("has_future", [False, True])
def test_a_call_behind_a_callback_that_waits_for_it_times_out(path, has_future):
    rank, group, has_returned = dist.get_rank(), impatient_group([0, 1]), threading.Event()
    if rank == 0:
        future = dist.barrier(group, async_op=True).get_future().then(lambda _: has_returned.wait())
        time.sleep(0.6)
        if has_future:
            work = dist.barrier(group, async_op=True)
            work.get_future()
        with pytest.raises(dist.DistBackendError, match="2 s waiting for a future's callback"):
            work.wait() if has_future else dist.barrier(group)
        has_returned.set()
        future.wait()
    if rank == 1:
        time.sleep(0.3)
        dist.barrier(group)


@pytest.mark.parametrize("late_ranks", [[], [0], [0, 1, 2]], ids=["none", "one", "all"])
def test_ranks_on_which_a_callback_ran_at_different_points_get_an_error(path, late_ranks):
    """Both calls have one shape, so nothing else would show that they were swapped."""
    group, gate = impatient_group(), torch.futures.Future()
    from_callback, from_program = torch.ones(1), torch.full([1], 10.0)
    future = torch.futures.collect_all([dist.barrier(async_op=True).get_future(), gate])
    future = future.then(lambda _: dist.all_reduce(from_callback, group=group))

    def call_both():
        try:
            if dist.get_rank() in late_ranks:
                dist.all_reduce(from_program, group=group)
        finally:
            gate.set_result(None)
        future.wait()
        if dist.get_rank() not in late_ranks:
            dist.all_reduce(from_program, group=group)

    if late_ranks == [0]:
        with pytest.raises(
            RuntimeError, match=r"rank 0 called .* outside any callback\n.* from a f"
        ):
            call_both()
        assert (from_callback.item(), from_program.item()) == (1, 10)
    else:
        call_both()
        assert (from_callback.item(), from_program.item()) == (3, 30)


def test_the_first_of_two_swapped_calls_fails_when_one_rank_is_late(path):
    """On that rank the future is done at once, so its callback comes before the program's call."""
    rank, first, second = dist.get_rank(), dist.new_group(), dist.new_group()
    from_callback, from_program = torch.ones(1), torch.full([1], 100.0)
    if rank == 1:
        dist.barrier()
    work = dist.barrier(first, async_op=True)
    if rank == 1:
        work.wait()
    future = work.get_future().then(lambda _: dist.all_reduce(from_callback, group=second))
    work = dist.all_reduce(from_program, group=second, async_op=True)
    if rank != 1:
        dist.barrier()
    for call in (work, future):
        with pytest.raises(RuntimeError, match="Timing has decided that order here"):
            call.wait()
    assert (from_callback.item(), from_program.item()) == (1, 100)


def run_with_late_callbacks(kinds, lags):
    """Make each step's call, from a callback so many steps later. Return the sums as they came."""
    group, gates, sums = dist.new_group(), [torch.futures.Future() for _ in kinds], []

    def call(step):
        tensor = torch.tensor([10.0**step])
        with contextlib.suppress(dist.DistBackendError):
            dist.all_reduce(tensor, group=group)
            sums.append((step, tensor.item()))

    def add_callback(step):
        gates[step].then(lambda _: call(step))

    for step, kind in enumerate(kinds + ["nothing"] * max(lags)):
        if kind == "call":
            call(step)
        elif kind == "callback":
            add_callback(step)
        elif kind == "nested callback":
            outer = torch.futures.Future()
            outer.then(lambda _, step=step: add_callback(step))
            outer.set_result(None)
        for number, lag in enumerate(lags):
            if number + lag == step:
                gates[number].set_result(None)
    dist.destroy_process_group(group)
    return sums


def test_callbacks_in_any_order_give_right_values_or_an_error(path):
    program, endings = random.Random(0), set()
    for _ in range(40):
        kinds = program.choices(["call", "callback", "nested callback"], k=4)
        usual, other = (program.choices([0, 0, 1, 3], k=4) for _ in range(2))
        of_rank_2 = program.choice([usual, other])
        sums = run_with_late_callbacks(kinds, of_rank_2 if dist.get_rank() == 2 else usual)
        assert all(total == 3 * 10**step for step, total in sums)
        assert len(sums) == 4 or of_rank_2 != usual
        endings.add(len(sums) == 4)
    assert endings == {True, False}


def test_one_rank_may_call_from_a_callback_that_it_waits_for(path):
    group, tensor = dist.new_group(), torch.ones(1)
    future = dist.barrier(async_op=True).get_future()
    if dist.get_rank() == 0:
        future.then(lambda _: dist.all_reduce(tensor, group=group)).wait()
    else:
        dist.all_reduce(tensor, group=group)
    assert tensor.item() == 3


def test_one_rank_may_add_a_callback_that_makes_no_call(path):
    """Rank 1 adds its callbacks when the future is done, and the others before."""
    rank, group, other = dist.get_rank(), dist.new_group(), torch.futures.Future()
    tensor = torch.ones(1)
    if rank == 1:
        dist.barrier()
    future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
    if rank == 0:
        other.then(lambda _: None)
    if rank == 1:
        future.wait()
    for _ in range(2):
        future = future.then(lambda _: dist.all_reduce(tensor, group=group))
    if rank != 1:
        dist.barrier()
    future.wait()
    other.set_result(None)
    assert tensor.item() == 9
