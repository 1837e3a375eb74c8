"""Jobs that cross a network."""

import re
import statistics

import figures
import pytest
from networks import run_on_hosts

PLAIN = {"PYTORCH_MPI_COMPRESSION": "off"}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("hosts", "large_all_reduce"),
    [("123", "pairwise reduction and ring"), ("1122", "running result along a chain")],
)
def test_collectives_and_the_store_work_over_tcp(tmp_path, hosts, large_all_reduce):
    source = """
        import socket, random_cases
        dist.init_process_group("mpi")
        for collective in random_cases.EVERY:
            random_cases.check(collective, dist.group.WORLD, 15, most_elements=500_000)
        random_cases.check_every(0, dist.group.WORLD, 500_000, 300_001, torch.bfloat16)
        random_cases.check_every(1, dist.group.WORLD, 500_000, 300_001, torch.float32, "AVG")
        random_cases.check_every(2, dist.group.WORLD, 500_000, 300_001, torch.float32)
        tensor = torch.ones(1)
        gloo = dist.new_group(backend="gloo")
        dist.all_reduce(tensor, group=gloo)
        # Otherwise Gloo's thread can let go of the tensor while Python exits, and abort.
        dist.destroy_process_group(gloo)
        del gloo
        say(dist.get_rank(), socket.gethostname(), tensor.item())
    """
    outcome = run_on_hosts(
        tmp_path, source, hosts, RATE="1gbit", PYTORCH_MPI_LOG=1, PYTORCH_MPI_COMPRESSION="lossless"
    )
    size = len(hosts)
    assert outcome.lines == [f"{rank} host{host} {size:.1f}" for rank, host in enumerate(hosts)]
    assert set(re.findall(r"rank 1: (\w+) of \d ranks: ([\w ]+),", outcome.stderr)) >= {
        ("all_reduce", large_all_reduce),
        ("all_gather", "ring"),
        ("reduce_scatter", "pairwise reduction"),
        ("all_to_all", "pairwise exchange"),
        ("broadcast", "chain"),
        ("gather", "one sender at a time"),
        ("reduce", "pairwise reduction and one sender at a time"),
    }


@pytest.mark.timed
@pytest.mark.parametrize(
    ("hosts", "all_reduce", "all_gather"),
    [("1234", 3 / 2, 3 / 4), ("1122", 1, 1 / 2), ("1212", 3 / 2, 1 / 2)],
)
def test_a_link_carries_no_more_than_the_formulas_say(tmp_path, hosts, all_reduce, all_gather):
    """The kernel counts headers too, and all that TCP sends again because a port dropped it."""
    source = """
        import random_cases
        def sent():
            dist.barrier()
            (line,) = (line for line in open("/proc/net/dev") if "lan:" in line)
            dist.barrier()
            return int(line.split()[9])
        dist.init_process_group("mpi")
        whole, part = torch.rand(1 << 21), torch.rand(1 << 19)
        before = sent()
        dist.all_reduce(whole)
        between = sent()
        random_cases.all_gather_single(whole, part)
        say((between - before) / whole.nbytes, (sent() - between) / whole.nbytes)
    """
    outcome = run_on_hosts(tmp_path, source, hosts, RATE="200mbit", PYTORCH_MPI_LOG=1, **PLAIN)
    assert len(outcome.lines) == 4
    for line in outcome.lines:
        assert [*map(float, line.split())] == pytest.approx([all_reduce, all_gather], rel=0.05)
    (rate,) = set(re.findall(rf"between {max(hosts)} machines at (\d+) Mbit/s", outcome.stderr))
    assert 0 < int(rate) < 400
    figures.report("the link's rate over the measured one", 200 / int(rate), 4)


def test_a_fast_sender_does_not_fill_the_memory_of_a_rank_that_waits_for_the_link(tmp_path):
    source = """
        from memory import peak
        dist.init_process_group("mpi")
        parts = [torch.zeros(length) for length in (1, 1 << 24, 1)]
        own = torch.full_like(parts[dist.get_rank()], 7)
        before = peak()
        dist.all_gather(parts, own)
        say(peak() - before < 16 << 20, *map(float, parts[1].aminmax()))
    """
    assert (
        run_on_hosts(tmp_path, source, "112", RATE="400mbit", **PLAIN).lines == ["True 7.0 7.0"] * 3
    )


@pytest.mark.timed
def test_an_all_reduce_uses_both_directions_of_a_link_at_once(tmp_path):
    """If they took turns, it would need twice the time in which its bytes cross one of them."""
    source = """
        dist.init_process_group("mpi")
        tensor = torch.empty(1 << 20)
        for _ in range(9):
            tensor.uniform_()
            dist.barrier()
            start = time.monotonic()
            dist.all_reduce(tensor)
            say(time.monotonic() - start)
    """
    rate = 200_000_000
    outcome = run_on_hosts(tmp_path, source, "12", RATE=f"{rate}bit", **PLAIN)
    one_way = 32 * (1 << 20) / rate
    crossings = statistics.median(map(float, outcome.lines)) / one_way
    assert crossings > 0.7, "the link is not limited"
    figures.report("times as long as one crossing", crossings, 1.4)


@pytest.mark.timed
@pytest.mark.parametrize("hosts", ["12", "123", "1122"])
def test_a_links_rate_and_delay_are_found_although_the_cores_are_busy(tmp_path, hosts):
    source = """
        import random_cases, subprocess
        busy = subprocess.Popen(["sh", "-c", "while :; do :; done"])
        dist.init_process_group("mpi")
        busy.kill()
        for collective in random_cases.EVERY:
            random_cases.check(collective, dist.group.WORLD, 4, most_elements=500_000)
        values = torch.arange(1 << 21, dtype=torch.int32)
        tensor = values + dist.get_rank()
        dist.all_reduce(tensor)
        size = dist.get_world_size()
        say(tensor.equal(size * values + sum(range(size))))
    """
    outcome = run_on_hosts(tmp_path, source, hosts, RATE="250mbit", DELAY=8000, PYTORCH_MPI_LOG=1)
    assert outcome.lines == ["True"] * len(hosts)
    found = re.findall(r"at (\d+) Mbit/s and (\d+) us, with (\d+) pieces", outcome.stderr)
    [(rate, delay)] = {(rate, delay) for rate, delay, _ in found}
    assert 0 < int(rate) < 300
    # Other tests can starve the delay line too, and the link is then really slower.
    figures.report("the link's rate over the measured one", 250 / int(rate), 2)
    assert 8000 <= int(delay) < 16_000
    assert min(int(pieces) for *_, pieces in found) > 2
