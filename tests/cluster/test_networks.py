"""Networks that are set up in ways which MPI does not expect."""

import re
from contextlib import contextmanager

import pytest
from test_cables import links_of, with_silent
from test_doctor import examine
from test_torchrun import torchrun
from testbed import finish, succeeded

SUMS = "of 3: [3.0, 3.0, 3.0, 3.0]"


@contextmanager
def with_jumbo_frames_that_the_switch_drops(cluster):
    """Each segment must be a packet of its own, as on a wire, for the switch to see its size."""
    cluster.add_network("jumbo", "10.60.0")
    for number, host in enumerate(cluster.hosts[:2], start=1):
        host.as_root(f"ip link set jumbo{number} mtu 9000 gso_max_segs 1")
    try:
        yield
    finally:
        cluster.remove_network("jumbo")


def test_a_network_that_drops_large_packets_is_named_and_passed_over(cluster, node1):
    words = ["run", "--hostfile=hosts", "all_reduce.py"]
    cause = "node1: jumbo1 10.60.0.1 connects, but its large packets do not reach node2\n  .* MTU"
    with with_jumbo_frames_that_the_switch_drops(cluster):
        passed_over = succeeded(node1.pytorch_mpi(*words))
        named = node1.pytorch_mpi(*words[:2], "--network=10.60.0.0/24", *words[2:])
    assert passed_over.stdout.count(SUMS) == 3
    assert re.match(f"warning: {cause}", passed_over.stderr)
    assert (named.returncode, named.stdout) == (1, "")
    assert re.match(f"error: {cause}", named.stderr)


@pytest.mark.full
def test_the_doctor_does_not_use_a_network_that_drops_large_packets(cluster, node1):
    with with_jumbo_frames_that_the_switch_drops(cluster):
        report = examine(node1, "--hostfile=hosts")
    assert report["healthy"]
    assert links_of(report, "node2")["jumbo2"].endswith("does not connect")


def on_second_address(cluster, label=""):
    """The first is one that the other hosts cannot reach."""

    def change(host):
        device, first = f"dev {host.interface}", f"192.168.{host.name[-1]}.9/24"
        own = f"{host.address}/24 {device}"
        named = f" label {host.interface}{label}" * bool(label)
        flush = f"ip address flush {device}"
        do = f"{flush}; ip address add {first} {device}; ip address add {own}{named}"
        return host.changed(do, f"{flush}; ip address add {own}")

    return cluster.changing_all(change)


@pytest.mark.parametrize("label", ["", pytest.param(":1", marks=pytest.mark.full)])
def test_a_job_runs_on_an_interfaces_second_address(cluster, node1, label):
    with on_second_address(cluster, label):
        done = succeeded(node1.pytorch_mpi("run", "--hostfile=hosts", "all_reduce.py"))
    assert (done.stdout.count(SUMS), done.stderr) == (3, "")


@pytest.mark.full
def test_so_do_torchruns_workers(cluster):
    with on_second_address(cluster):
        for job in torchrun(cluster, "all_reduce.py"):
            assert "of 2: [1.0, 1.0, 1.0, 1.0]" in succeeded(finish(job)).stdout


def test_another_open_mpi_is_not_sent_to_a_second_address(cluster, node1):
    with on_second_address(cluster), with_silent(cluster.hosts[1], "ompi_info"):
        done = node1.pytorch_mpi("run", "--hostfile=hosts", "all_reduce.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: node2: its Open MPI knows only the first address of lan2")
