"""What staging costs: copies, pinned memory and time."""

import cuda_jobs
import figures
import pytest
import stand_in
import torch
import torch.distributed as dist
from cuda_jobs import MIB, full, holds, in_each_mode
from networks import run_on_hosts
from paths import group_as_between_machines

pytestmark = [*cuda_jobs.marks, stand_in.required]


@in_each_mode(3)
def test_a_bucket_takes_few_copies(wait):
    for group in (dist.group.WORLD, group_as_between_machines()):
        tensor = full(25 * MIB, 1)
        before = stand_in.count("copies")
        dist.all_reduce(tensor, group=group)
        assert 0 < stand_in.count("copies") - before <= 64
        assert holds(tensor, 3)


@in_each_mode(3)
def test_pinned_memory_is_bounded_and_reused(wait):
    # Otherwise the group would get what earlier ones have left in PyTorch's cache.
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    rank, group, before = dist.get_rank(), dist.new_group(), stand_in.count("pinned_bytes")
    allocations = []
    for _ in range(3):
        for length in (1, MIB, 25 * MIB, 100 * MIB):
            dist.all_reduce(torch.empty(length, device="cuda"), group=group)
        allocations.append(stand_in.count("pinned_allocations"))
    assert len(set(allocations)) == 1

    sent, received = [full(6 * MIB, rank) for _ in range(8)], [full(6 * MIB, 9) for _ in range(8)]
    works = [dist.isend(tensor, (rank + 1) % 3, group) for tensor in sent]
    works += [dist.irecv(tensor, (rank - 1) % 3, group) for tensor in received]
    for work in works:
        work.wait()
    assert all(holds(tensor, (rank - 1) % 3) for tensor in received)
    assert 0 < stand_in.count("pinned_bytes") - before <= 64 << 20


@pytest.mark.timed
@pytest.mark.parametrize("wait", cuda_jobs.WAITS)
def test_copies_as_slow_as_the_link_are_few(tmp_path, wait):
    """Each figure is the best of three, since other work on the machine can only add to it."""
    source = """
        import stand_in
        dist.init_process_group("mpi")
        rank, values = dist.get_rank(), torch.rand(25 << 18)
        tensors = {"cpu": values, "cuda": values.cuda()}

        def seconds_of(call, tensor):
            dist.barrier()
            start = time.monotonic()
            call(tensor)
            torch.cuda.synchronize()
            dist.barrier()
            return time.monotonic() - start

        def send(tensor):
            dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0) if rank == 1 else None

        with stand_in.copies_taking(latency=20e-6, rate=50e6):
            for call in (dist.all_reduce, send):
                copies = stand_in.count("copies")
                times = [[seconds_of(call, each) for each in tensors.values()] for _ in range(3)]
                on_cpu, on_gpu = map(min, zip(*times))
                if rank == 0:
                    say(call.__name__, on_cpu, on_gpu, (stand_in.count("copies") - copies) / 3)
    """
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_COMPRESSION="off")
    lines = run_on_hosts(tmp_path, source, "123", RATE="400mbit", **variables).lines
    print(*lines, sep="\n")
    assert [line.split()[0] for line in lines] == ["all_reduce", "send"]
    for line in lines:
        on_cpu, on_gpu, copies = map(float, line.split()[1:])
        assert on_gpu > (25 << 20) / 50e6, line
        figures.report(f"{line.split()[0]}, times as long as on the CPU", on_gpu / on_cpu, 1.25)
        assert copies <= 64, line
