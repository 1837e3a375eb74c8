"""What the backend does about TCP's congestion control, and about links that outrun the cores."""

import re
from pathlib import Path

import pytest
from networks import run_on_hosts

pytestmark = pytest.mark.slow

SETTINGS = Path("/proc/sys/net/ipv4")


@pytest.mark.parametrize(
    ("hosts", "default", "is_root", "used"),
    [
        ("123", "bbr", True, "cubic"),
        ("123", "bbr", False, "cubic"),
        ("112", "bbr", True, "cubic"),
        ("12", "bbr", True, "bbr"),
        ("123", "reno", True, "reno"),
    ],
)
def test_more_than_two_ranks_leave_bbr(tmp_path, hosts, default, is_root, used):
    if default not in (SETTINGS / "tcp_available_congestion_control").read_text():
        pytest.skip("this kernel has no BBR")
    if not is_root and used not in (SETTINGS / "tcp_allowed_congestion_control").read_text():
        used = "reno"
    source = rf"""
        import ctypes, re, subprocess
        if not {is_root}:
            version_3, no_capabilities = (ctypes.c_int * 2)(0x20080522), (ctypes.c_int * 6)()
            assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0
        dist.init_process_group("mpi")
        parts = torch.rand(dist.get_world_size(), 1 << 20)
        dist.all_to_all_single(torch.empty_like(parts), parts)
        dist.barrier()
        listing = subprocess.check_output(["ss", "--tcp", "--info"], text=True)
        for name, sent in re.findall(r"^\s+(\w+) .* bytes_acked:(\d+)", listing, re.MULTILINE):
            if int(sent) > 1 << 20:
                say(name)
        dist.barrier()
    """
    names = run_on_hosts(tmp_path, source, hosts, CONGESTION=default).lines
    # Each rank lists its host's connections, of which one goes from each rank to each on another.
    connections = sum(hosts.count(host) * (len(hosts) - hosts.count(host)) for host in hosts)
    assert names == [used] * connections


def test_two_ranks_in_lockstep_give_right_results(tmp_path):
    source = """
        import random_cases
        dist.init_process_group("mpi")
        for collective in random_cases.EVERY:
            random_cases.check(collective, dist.group.WORLD, 6, most_elements=500_000)
        later_group = dist.new_group()
        for seed, dtype in enumerate([torch.bfloat16, torch.float32]):
            random_cases.check_every(seed, later_group, 2_500_000, 2_400_001, dtype)
        values = torch.arange(5_000_001, dtype=torch.int32)
        tensor = values + dist.get_rank()
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        say(tensor.equal(2 * values + 1))
    """
    for _ in range(5):
        outcome = run_on_hosts(tmp_path, source, "12", CONGESTION="cubic", PYTORCH_MPI_LOG=1)
        assert outcome.lines == ["True", "True"]
        taken = r"(\w+) of 2 ranks: ([\w ]+), in pieces of up to 2097152 bytes, .* in lockstep"
        if found := set(re.findall(taken, outcome.stderr)):
            assert "pieces in flight" not in outcome.stderr
            assert found >= {
                ("all_reduce", "direct reduction in one step"),
                ("all_reduce", "direct reduction in two steps"),
                ("all_gather", "ring"),
                ("reduce_scatter", "pairwise reduction"),
                ("all_to_all", "pairwise exchange"),
            }
            return
    pytest.skip("the link did not outrun the cores in any of five jobs")


@pytest.mark.parametrize(
    "variables",
    [{"RATE": "10gbit", "QUEUE": "1mb"}, {"PYTORCH_MPI_CHUNK_BYTES": 512 << 10}],
    ids=["10 Gbit/s", "short pieces"],
)
def test_there_is_no_lockstep_with(tmp_path, variables):
    source = """
        dist.init_process_group("mpi")
        dist.barrier()
    """
    outcome = run_on_hosts(
        tmp_path, source, "12", CONGESTION="cubic", PYTORCH_MPI_LOG=1, **variables
    )
    assert outcome.stderr.count("pieces in flight") == 2
