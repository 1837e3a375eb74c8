"""Hosts with cables between some of them, beside a slow management network."""

import json
import re
import textwrap

import pytest
from networks import run_on_hosts

pytestmark = pytest.mark.slow

# Neighbours in the host list are not always neighbours on the ring.
RING = "1-3 3-2 2-4 4-1"
COUNTING = """
import json, random_cases
def sent():
    dist.barrier()
    rows = (line.replace(":", " ").split() for line in open("/proc/net/dev") if ":" in line)
    counts = {row[0]: int(row[9]) for row in rows if row[0].startswith(("lan", "cable"))}
    dist.barrier()
    return counts
def count(name, call, tensor):
    before = sent()
    call(tensor)
    shares = {link: (now - before[link]) / tensor.nbytes for link, now in sent().items()}
    say(json.dumps([name, dist.get_rank(), shares]))
dist.init_process_group("mpi")
rank, size = dist.get_rank(), dist.get_world_size()
"""


def run_counting(folder, source, hosts, cables, **variables):
    """Return what each interface of each rank has sent in each call, in tensors."""
    variables |= {"CABLES": cables, "CABLE_RATE": "400mbit", "PYTORCH_MPI_COMPRESSION": "off"}
    outcome = run_on_hosts(folder, COUNTING + textwrap.dedent(source), hosts, **variables)
    return {(name, rank): shares for name, rank, shares in map(json.loads, outcome.lines)}, outcome


@pytest.mark.parametrize(
    ("hosts", "cables", "compression"),
    [("1234", RING, "auto"), ("1234", "1-4 2-4 3-4", "off"), ("13213", "1-2 2-3", "lossless")],
    ids=["ring", "star", "line with several ranks on a host"],
)
def test_every_call_keeps_its_bits_and_to_the_cables(tmp_path, hosts, cables, compression):
    source = """
        # Ranks 0 and 1 have no cable, so a rank that is no member relays for that group.
        groups = [dist.group.WORLD, dist.new_group([0, 1]), dist.new_group([0, 1, 2])]
        def check_all(_):
            for group in (each for each in groups if dist.get_rank(each) >= 0):
                for collective in random_cases.EVERY:
                    random_cases.check(collective, group, 4, most_elements=300_000)
                for seed, dtype in enumerate([torch.bfloat16, torch.float32]):
                    random_cases.check_every(seed, group, 300_000, 300_001, dtype)
        count("all", check_all, torch.empty(1 << 20, dtype=torch.uint8))
    """
    variables = {"CABLES": cables, "CABLE_RATE": "1gbit", "PYTORCH_MPI_COMPRESSION": compression}
    outcome = run_on_hosts(tmp_path, COUNTING + textwrap.dedent(source), hosts, **variables)
    assert len(outcome.lines) == len(hosts)
    for _, _, megabytes in map(json.loads, outcome.lines):
        assert megabytes.pop("lan") < 0.3
        assert min(megabytes.values()) > 10


def test_a_ring_carries_what_the_formulas_say_both_ways_round(tmp_path):
    source = """
        whole = torch.randn(6 << 20).bfloat16()
        count("all_reduce", dist.all_reduce, whole)
        part = whole[: len(whole) // size].clone()
        count("all_gather", lambda whole: random_cases.all_gather_single(whole, part), whole)
    """
    shares, _ = run_counting(tmp_path, source, "1234", RING)
    for rank in range(4):
        for name, expected in ("all_reduce", 1 / 2 + 3 / 8), ("all_gather", 3 / 8):
            assert shares[name, rank].pop("lan") < 0.002
            assert [*shares[name, rank].values()] == pytest.approx([expected] * 2, rel=0.06)


def test_a_send_passes_through_hosts_whose_programs_make_no_call_or_have_ended(tmp_path):
    source = f"""
        from pathlib import Path
        arrived = Path({str(tmp_path / "arrived")!r})
        values = torch.arange(1 << 21, dtype=torch.int32)
        def pass_across(tensor):
            if rank == 0:
                dist.send(values, 1)
            elif rank == 1:
                dist.recv(tensor.zero_(), 0)
                assert tensor.equal(values)
                arrived.touch()
            while not arrived.exists():
                time.sleep(0.05)
        count("send", pass_across, values.clone())
        if rank < 2:
            time.sleep(1)
            pass_across(values.clone())
    """
    shares, _ = run_counting(tmp_path, source, "1234", RING)
    assert shares["send", 0].pop("lan") < 0.002
    assert [*shares["send", 0].values()] == pytest.approx([0.5, 0.5], rel=0.06)
    assert shares["send", 2]["cable2"] == pytest.approx(0.5, rel=0.06)


def test_a_relay_does_not_pile_up_what_a_late_receiver_has_not_asked_for(tmp_path):
    source = """
        from memory import peak
        dist.init_process_group("mpi")
        ends, small = dist.new_group([0, 2]), torch.empty(1 << 13)
        dist.barrier()
        before = peak()
        time.sleep(3 * (dist.get_rank() == 2))
        for turn in range(3000 * (dist.get_rank() != 1)):
            dist.broadcast(small.fill_(turn * (dist.get_rank() == 0)), 0, ends)
            assert small[-1] == turn
        dist.barrier()
        say(peak() - before < 24 << 20)
    """
    assert run_on_hosts(tmp_path, source, "123", CABLES="1-2 2-3").lines == ["True"] * 3


@pytest.mark.parametrize("links", [3, 4])
def test_several_links_between_two_hosts_carry_equal_shares(tmp_path, links):
    source = """
        tensor = torch.rand(1 << 22)
        count("all_reduce", dist.all_reduce, tensor)
        count("send", lambda tensor: dist.recv(tensor, 0) if rank else dist.send(tensor, 1), tensor)
    """
    shares, outcome = run_counting(tmp_path, source, "12", "1-2 " * links, PYTORCH_MPI_LOG=1)
    assert set(re.findall(r"over (\d+) links", outcome.stderr)) == {str(links)}
    for key in ("all_reduce", 0), ("all_reduce", 1), ("send", 0):
        del shares[key]["lan"]
        assert [*shares[key].values()] == pytest.approx([1 / links] * links, rel=0.06)
