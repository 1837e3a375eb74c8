"""What the backend does about TCP's congestion control, and about links that outrun the cores."""

import re
from pathlib import Path

import pytest
from networks import run_on_hosts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("hosts", "default", "used"),
    [
        ("123", "bbr", "cubic"),
        ("112", "bbr", "cubic"),
        ("12", "bbr", "bbr"),
        ("123", "reno", "reno"),
    ],
)
def test_more_than_two_ranks_leave_bbr(tmp_path, hosts, default, used):
    if default not in Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text():
        pytest.skip("this kernel has no BBR")
    source = r"""
        import re, subprocess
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


@pytest.mark.parametrize("chunk_bytes", ["auto", 100_000])
def test_two_ranks_in_lockstep_give_right_results(tmp_path, chunk_bytes):
    source = """
        import random_cases
        dist.init_process_group("mpi")
        for group in dist.group.WORLD, dist.new_group():
            for collective in random_cases.EVERY:
                random_cases.check(collective, group, 4, most_elements=3_000_000)
        values = torch.arange(5_000_001, dtype=torch.int32)
        tensor = values + dist.get_rank()
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        say(tensor.equal(2 * values + 1))
    """
    variables = {"PYTORCH_MPI_LOG": 1, "PYTORCH_MPI_CHUNK_BYTES": chunk_bytes}
    for _ in range(5):
        outcome = run_on_hosts(tmp_path, source, "12", CONGESTION="cubic", **variables)
        assert outcome.lines == ["True", "True"]
        if pieces := re.findall(r"up to (\d+) bytes, .* in lockstep", outcome.stderr):
            assert "pieces in flight" not in outcome.stderr
            longest = max(map(int, pieces))
            assert longest == (2 << 20 if chunk_bytes == "auto" else chunk_bytes)
            return
    pytest.skip("the link did not outrun the cores in any of five jobs")


def test_a_link_that_the_cores_can_fill_is_not_used_in_lockstep(tmp_path):
    source = """
        dist.init_process_group("mpi")
        dist.barrier()
    """
    shape = {"RATE": "10gbit", "QUEUE": "1mb", "CONGESTION": "cubic"}
    outcome = run_on_hosts(tmp_path, source, "12", PYTORCH_MPI_LOG=1, **shape)
    assert outcome.stderr.count("pieces in flight") == 2
