"""Every call gives the right values with CUDA tensors."""

import os
import re
from unittest import mock

import cuda_jobs
import pytest
import random_cases
import stand_in
import torch
import torch.distributed as dist
from cuda_jobs import MIB, full, holds, in_each_mode, on_ranks
from networks import run_on_hosts
from paths import group_as_between_machines

from pytorch_mpi.doctor import gpu_cases

pytestmark = cuda_jobs.marks


def check_random_cases(group, count, most_elements, device="cuda"):
    with stand_in.copies_taking(jitter=0.002, seed=dist.get_rank() + 1):
        for collective in random_cases.EVERY:
            random_cases.check(collective, group, count, most_elements, device, random_cases.DENSE)


@in_each_mode(1, 2, 3)
def test_random_calls(wait):
    with mock.patch.dict(os.environ, PYTORCH_MPI_COMPRESSION="lossless"):
        through_mpi = group_as_between_machines()
    check_random_cases(dist.group.WORLD, 8, 600_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        check_random_cases(through_mpi, 8, 600_000)


@in_each_mode(1, 2, 3)
def test_calls_on_values_that_kernels_have_yet_to_write(wait):
    with stand_in.copies_taking(latency=0.001):
        for name, case in gpu_cases.CASES.items():
            if "during a call" not in name:
                case()


@in_each_mode(2)
def test_tensors_that_are_not_contiguous(wait):
    with stand_in.copies_taking(jitter=0.002):
        for collective in random_cases.EVERY:
            random_cases.check(collective, dist.group.WORLD, 10, 20_000, "cuda")


@on_ranks(1, "host")
def test_tensors_of_one_call_must_share_a_device():
    with pytest.raises(ValueError, match="must be on one device"):
        random_cases.all_gather_single(torch.ones(1), full(1, 1))


@in_each_mode(2, 3)
def test_ranks_may_mix_host_and_cuda_tensors(wait):
    check_random_cases(dist.group.WORLD, 4, 600_000, "cuda" if dist.get_rank() == 1 else "cpu")


@in_each_mode(2)
def test_a_tensor_that_is_larger_than_the_pinned_memory(wait):
    rank = dist.get_rank()
    values = torch.arange(40 * MIB, dtype=torch.int32)
    tensor = (values + rank).cuda()
    cuda_jobs.make_late(1)
    with stand_in.copies_taking(latency=0.05 * rank):
        dist.broadcast(tensor, 0)
    with stand_in.copies_taking(latency=0.002):
        dist.all_reduce(tensor)
    assert tensor.cpu().equal(2 * values)


@in_each_mode(3)
def test_all_to_all_in_place(wait):
    tensor = full(3 * MIB, dist.get_rank())
    dist.all_to_all_single(tensor, tensor)
    assert tensor.cpu().equal(torch.arange(3.0).repeat_interleave(MIB))


@in_each_mode(2)
def test_a_shorter_message_leaves_the_rest_of_the_tensor(wait):
    if dist.get_rank() == 0:
        dist.send(full(MIB, 1), 1)
        return
    tensor = full(2 * MIB, 7)
    assert dist.recv(tensor) == 0
    assert holds(tensor[:MIB], 1)
    assert holds(tensor[MIB:], 7)


@on_ranks(2, "host", PYTORCH_MPI_DEVICE_PATH="direct")
def test_the_direct_path_leaves_the_copies_to_mpi():
    try:
        dist.all_reduce(full(1, 1))
    except RuntimeError as error:
        if "cannot use CUDA memory" in str(error) and not stand_in.is_loaded:
            pytest.skip("this MPI is not CUDA-aware")
        raise
    with stand_in.copies_taking(latency=0.0002):
        for collective in random_cases.EVERY:
            random_cases.check(collective, dist.group.WORLD, 6, 200_000, "cuda", random_cases.DENSE)
    if stand_in.is_loaded:
        group, tensor = dist.new_group(), full(MIB, dist.get_rank())
        before = stand_in.count("pinned_bytes")
        dist.broadcast(tensor, 1, group)
        assert holds(tensor, 1)
        assert stand_in.count("pinned_bytes") == before


@pytest.mark.parametrize("wait", cuda_jobs.WAITS)
def test_across_hosts_with_compression(tmp_path, wait):
    source = """
        import random_cases, stand_in
        from pytorch_mpi.doctor import gpu_cases
        dist.init_process_group("mpi")
        with stand_in.copies_taking(jitter=0.002, seed=dist.get_rank() + 1):
            for name, case in gpu_cases.CASES.items():
                if "during a call" not in name:
                    case()
            for call in random_cases.EVERY:
                random_cases.check(call, dist.group.WORLD, 4, 600_000, "cuda", random_cases.DENSE)
            os.environ["PYTORCH_MPI_COMPRESSION"] = "int8"
            lossy, on_host = dist.new_group(), torch.randn(8_000_003)
            on_gpu = on_host.cuda()
            for tensor in (on_host, on_gpu):
                dist.all_reduce(tensor, group=lossy)
            say(on_gpu.cpu().equal(on_host))
    """
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_LOG=1, PYTORCH_MPI_COMPRESSION="lossless")
    outcome = run_on_hosts(tmp_path, source, "123", RATE="1gbit", **variables)
    assert outcome.lines == ["True"] * 3
    chosen = r"all_reduce of 3 ranks: pairwise reduction and ring.*compression: (\w+)"
    assert set(re.findall(chosen, outcome.stderr)) >= {"lossless", "int8"}
    assert ("the stream waits" in outcome.stderr) == (wait == "stream")


@pytest.mark.parametrize("wait", cuda_jobs.WAITS)
@pytest.mark.parametrize("hosts", ["12", "123"])
def test_across_hosts_whose_link_is_fast_enough_for_long_pieces(tmp_path, wait, hosts):
    """Those leave from the pinned window and arrive in it. The tensor is larger than that.

    On a quiet machine, two hosts work in lockstep.
    """
    source = """
        import random_cases
        dist.init_process_group("mpi")
        rank, size = dist.get_rank(), dist.get_world_size()
        device = "cpu" if rank == 1 else "cuda"
        for call in random_cases.EVERY:
            random_cases.check(call, dist.group.WORLD, 4, 600_000, device, random_cases.DENSE)
        values = torch.arange(15_000_000, dtype=torch.int32)
        tensor = (values + rank).to(device)
        dist.all_reduce(tensor)
        say(tensor.cpu().equal(size * values + sum(range(size))))
    """
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_LOG=1, PYTORCH_MPI_COMPRESSION="off")
    variables |= {"CONGESTION": "cubic", **cuda_jobs.LATE}
    outcome = run_on_hosts(tmp_path, source, hosts, **variables)
    assert outcome.lines == ["True"] * len(hosts)
    assert max(map(int, re.findall(r"in pieces of up to (\d+)", outcome.stderr))) > 64 << 10


def test_across_hosts_a_piece_stays_in_the_window_until_ucx_has_read_it(tmp_path):
    """UCX reads the first piece only once the receiver comes. The zeros shrink, and go at once."""
    source = """
        if "lan" not in os.listdir("/sys/class/net"):  # UCX looks for the host's interfaces there.
            line = 'mount -t sysfs none /sys && exec "$@"'
            os.execlp("unshare", "unshare", "--mount", "sh", "-c", line, "-", *sys.orig_argv)
        dist.init_process_group("mpi")
        torch.manual_seed(0)
        values = torch.zeros(80 << 20, dtype=torch.uint8)
        values[: 512 << 10].random_()
        tensor = torch.ones_like(values).cuda() if dist.get_rank() else values.cuda()
        dist.barrier()
        time.sleep(dist.get_rank())
        dist.broadcast(tensor, 0)
        say(tensor.cpu().equal(values))
    """
    variables = cuda_jobs.variables("host", PYTORCH_MPI_COMPRESSION="lossless", OMPI_MCA_pml="ucx")
    variables |= {"OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
    variables |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lan", "UCX_RNDV_THRESH": "16k"}
    assert run_on_hosts(tmp_path, source, "12", **variables).lines == ["True"] * 2
