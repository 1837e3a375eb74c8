"""Device tensors. Touching the simulated device's memory from the host kills the rank."""

import signal
import time

import jobs
import pytest
import random_cases
import torch
import torch.distributed as dist
from devices import open_device
from paths import group_as_between_machines
from random_cases import assert_same
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.extended

CHUNK = 4096
staged = pytest.mark.ranks(3, PYTORCH_MPI_CHUNK_BYTES=CHUNK)
direct = pytest.mark.ranks(3, PYTORCH_MPI_CHUNK_BYTES=CHUNK, PYTORCH_MPI_DEVICE_PATH="direct")
each_device = pytest.mark.parametrize("kind", ["simulated", "cuda"])


def late_values(device, length, seconds=0.05):
    """Return zeros, which a kernel that is still queued will turn into rank + 1."""
    tensor = torch.zeros(length).to(device.name)
    values = torch.full((length,), dist.get_rank() + 1.0).to(device.name)
    values.cpu()
    device.stall(seconds)
    return tensor.copy_(values)


def run_late(call, device, group):
    """Return what arrives from a late tensor, and what should."""
    rank, tensor = dist.get_rank(), late_values(device, 5000)
    if call == "send":
        received = torch.zeros(5000)
        work = dist.irecv(received, (rank - 1) % 3, group)
        dist.send(tensor, (rank + 1) % 3, group)
        work.wait()
        return received, torch.full((5000,), (rank - 1) % 3 + 1.0)
    if call == "recv":
        # The late kernel must not overwrite the message.
        work = dist.isend(torch.full((5000,), 9.0), (rank + 1) % 3, group)
        dist.recv(tensor, (rank - 1) % 3, group)
        work.wait()
        return tensor.cpu(), torch.full((5000,), 9.0)
    if work := dist.all_reduce(tensor, group=group, async_op=call == "asynchronous"):
        work.get_future().wait()
    return tensor.cpu(), torch.full((5000,), 6.0)


each_call = pytest.mark.parametrize("call", ["blocking", "asynchronous", "send", "recv"])


@staged
@each_device
@pytest.mark.parametrize("collective", random_cases.EVERY)
def test_collectives(kind, simulator, collective):
    device, group = open_device(kind, simulator)
    for each in (group, group_as_between_machines()):
        random_cases.check(collective, each, count=15, most_elements=20_000, device=device.name)


@staged
@each_device
@each_call
def test_ordered_against_the_callers_stream(kind, simulator, call):
    device, group = open_device(kind, simulator)
    assert_same(*run_late(call, device, group))
    with device.other_stream():
        assert_same(*run_late(call, device, group))


@staged
@each_call
def test_results_are_wrong_without_the_wait_for_the_stream(simulator, call):
    """The control for the test above: events that never hold anything up remove that wait."""
    device, group = open_device("simulated", simulator)
    device.controls.ignore_events(True)
    try:
        actual, expected = run_late(call, device, group)
    finally:
        device.controls.ignore_events(False)
    assert not torch.equal(actual, expected)


@staged
@each_device
def test_asynchronous_call_does_not_wait_and_keeps_its_input_alive(kind, simulator):
    device, group = open_device(kind, simulator)
    output = torch.zeros(3 * 5000).to(device.name)
    late = late_values(device, 5000, seconds=1)
    work = random_cases.all_gather_single(output, late, group=group, async_op=True)
    assert device.is_busy()
    assert not work.is_completed()
    del late
    wall, cpu = time.monotonic(), time.process_time()
    work.wait()
    assert time.process_time() - cpu < 0.3 * (time.monotonic() - wall)
    with device.other_stream():
        assert_same(output, torch.tensor([1.0, 2, 3]).repeat_interleave(5000))


@staged
def test_a_callback_behind_later_calls_waits_for_its_futures_stream(simulator):
    device, group = open_device("simulated", simulator)
    tensor = torch.ones(4).to(device.name)

    def write_late(_):
        device.controls.use_stream(1)  # Until the callback ends. The next one gets another.
        return late_values(device, 5000, seconds=0.2)

    if dist.get_rank() == 1:
        time.sleep(0.3)
    future = dist.all_reduce(tensor, group=group, async_op=True).get_future()
    if dist.get_rank() != 1:
        future = future.then(write_late)
    later = dist.barrier(group, async_op=True)
    if dist.get_rank() != 1:
        seen = future.then(lambda done: done.value().cpu()).wait()
        assert_same(seen, torch.full((5000,), dist.get_rank() + 1.0))
    later.wait()


@staged
@each_device
def test_ranks_may_mix_host_and_device_tensors(kind, simulator):
    device, group = open_device(kind, simulator)
    for collective in random_cases.EVERY:
        place = device.name if dist.get_rank() == 1 else "cpu"
        random_cases.check(collective, group, count=5, most_elements=20_000, device=place)


@staged
@each_device
@pytest.mark.parametrize("on_device", [[0], [0, 1]], ids=str)
def test_a_pair_trades_device_tensors(kind, simulator, on_device):
    device, _ = open_device(kind, simulator)
    rank, pair = dist.get_rank(), dist.new_group([0, 1])
    for collective in random_cases.EVERY if rank < 2 else []:
        place = device.name if rank in on_device else "cpu"
        random_cases.check(collective, pair, count=10, most_elements=20_000, device=place)


@staged
@each_device
def test_tensors_of_one_call_must_share_a_device(kind, simulator):
    device, group = open_device(kind, simulator)
    with pytest.raises(ValueError, match="must be on one device"):
        random_cases.all_gather_single(torch.ones(3), torch.ones(1).to(device.name), group=group)


@staged
@each_device
def test_all_to_all_in_place(kind, simulator):
    device, group = open_device(kind, simulator)
    tensor = late_values(device, 3 * 5000)
    dist.all_to_all_single(tensor, tensor, group=group)
    assert_same(tensor, torch.tensor([1.0, 2, 3]).repeat_interleave(5000))


@staged
@each_device
def test_distributed_data_parallel(kind, simulator):
    device, group = open_device(kind, simulator)
    model = torch.nn.Linear(3000, 1, bias=False).to(device.name)
    wrapped = DistributedDataParallel(model, process_group=group)
    inputs = torch.arange(3000.0).view(1, -1)
    wrapped((3 * inputs * dist.get_rank()).to(device.name)).sum().backward()
    torch.testing.assert_close(model.weight.grad.cpu(), 3 * inputs)


@staged
def test_pinned_memory_is_bounded_and_reused(simulator):
    device, _ = open_device("simulated", simulator)
    rank, group, controls = dist.get_rank(), dist.new_group(), device.controls
    before = controls.pinned_bytes()

    def allocations_of_one_round():
        tensors = [late_values(device, 50 * CHUNK, seconds=0) for _ in range(20)]
        at_start = controls.pinned_allocations()
        dist.all_reduce(tensors[0], group=group)
        after_all_reduce = controls.pinned_allocations()
        works = [dist.isend(tensor, (rank + 1) % 3, group) for tensor in tensors[:10]]
        works += [dist.irecv(tensor, (rank - 1) % 3, group) for tensor in reversed(tensors[10:])]
        for work in works:
            work.wait()
        assert tensors[-1].cpu().eq(6).all()
        return after_all_reduce - at_start, controls.pinned_allocations() - after_all_reduce

    for_all_reduce, for_messages = zip(*(allocations_of_one_round() for _ in range(5)), strict=True)
    assert 0 < controls.pinned_bytes() - before <= 40 * CHUNK
    assert for_all_reduce[0] > 0
    assert for_all_reduce[1:] == (0, 0, 0, 0)
    # Timing decides which round first needs each buffer. Without reuse, each piece would need one.
    assert for_messages[0] > 0
    assert sum(for_messages) <= 8


@staged
def test_staging_a_piece_never_blocks_the_thread_that_moves_the_messages(simulator):
    device, group = open_device("simulated", simulator)
    for collective, arguments, value in ((dist.all_reduce, [], 6), (dist.broadcast, [1], 2)):
        tensor = late_values(device, 50 * CHUNK, seconds=0)
        before = device.controls.blocking_waits()
        collective(tensor, *arguments, group=group)
        assert device.controls.blocking_waits() - before == 1  # At the end, not for 200 pieces.
        assert tensor.cpu().eq(value).all()


@direct
def test_direct_path_never_lets_a_reduction_read_device_memory(simulator):
    device, group = open_device("simulated", simulator)
    for collective in random_cases.REDUCING:
        random_cases.check(collective, group, count=15, most_elements=20_000, device=device.name)


@direct
def test_direct_path_hands_device_memory_to_mpi(simulator):
    device, group = open_device("simulated", simulator)
    device.controls.open_memory_to_host(True)
    try:
        for collective in random_cases.MOVING:
            random_cases.check(collective, group, 15, most_elements=20_000, device=device.name)
        tensor = late_values(device, 5000)
    finally:
        device.controls.open_memory_to_host(False)
    downloaded = device.controls.bytes_downloaded()
    dist.broadcast(tensor, 2, group)
    assert device.controls.bytes_downloaded() == downloaded
    assert tensor.cpu().eq(3).all()


@direct
def test_direct_path_on_cuda(simulator):
    device, group = open_device("cuda", simulator)
    try:
        dist.all_reduce(torch.ones(1, device=device.name), group=group)
    except RuntimeError as error:
        if "cannot use CUDA memory" in str(error):
            pytest.skip("this MPI is not CUDA-aware")
        raise
    for collective in random_cases.EVERY:
        random_cases.check(collective, group, count=15, most_elements=20_000, device=device.name)


@pytest.mark.parametrize(
    ("path", "words"),
    [("staged", "staged through pinned host memory"), ("direct", "handed directly to MPI")],
)
def test_log_tells_the_path_and_the_host_may_not_touch_the_device(tmp_path, simulator, path, words):
    source = f"""
        import ctypes, devices
        device = devices.Simulated({simulator!r})
        dist.init_process_group("mpi")
        tensor = torch.ones(2).to(device.name)
        for each in (tensor, tensor, torch.ones(2)):
            dist.broadcast(each, 0)
        ctypes.string_at(tensor.data_ptr(), 1)
    """
    variables = {"PYTORCH_MPI_LOG": 1, "PYTORCH_MPI_DEVICE_PATH": path, "PYTHONPATH": jobs.HERE}
    outcome = jobs.run_script(tmp_path, source, **variables)
    on_device, on_host = (line for line in outcome.stderr.splitlines() if "pytorch-mpi r" in line)
    assert on_device.startswith("pytorch-mpi rank 0: broadcast on sim:0: ")
    assert on_device.endswith(words)
    assert on_host == "pytorch-mpi rank 0: broadcast on cpu: host memory"
    assert outcome.status == -signal.SIGSEGV


def test_a_message_from_a_rank_that_has_exited_waits_for_a_busy_device(tmp_path, simulator):
    source = f"""
        import devices
        device = devices.Simulated({simulator!r})
        dist.init_process_group("mpi")
        if dist.get_rank() == 0:
            dist.send(torch.ones(1), 1)
            sys.exit()
        tensor = torch.zeros(1).to(device.name)
        device.stall(3)
        dist.recv(tensor, 0)
        say(tensor.cpu().item())
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2, PYTHONPATH=jobs.HERE)
    assert outcome.succeeded().lines == ["1.0"]
