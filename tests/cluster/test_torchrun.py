"""A script that says "nccl", started as its author would have."""

import pytest
from testbed import HERE, finish, succeeded
from watching import await_silence

SCRIPT = HERE.parent / "backend/programs/nccl_training.py"
WAITING = """
import torch.distributed as dist, time
dist.init_process_group("nccl")
print("ready", flush=True)
time.sleep(100)
"""


def trained_on(*hosts):
    return [f"{rank} {rank} {host} pytorch_mpi._C True" for rank, host in enumerate(hosts)]


@pytest.fixture(autouse=True)
def scripts(cluster):
    for host in cluster.hosts:
        host.path("nccl.py").write_text(SCRIPT.read_text())
        host.path("waiting.py").write_text(WAITING)


def torchrun(cluster, *words, **env):
    """On node2 and node3, with rank 0 on the first."""
    command = [cluster.prefix / "bin/torchrun", "--nnodes=2", "--master-addr=node2"]
    hosts = enumerate(cluster.hosts[1:])
    return [host.start(*command, f"--node-rank={n}", *words, env=env) for n, host in hosts]


def assert_nothing_is_left(cluster):
    await_silence(cluster)
    for host in cluster.hosts:
        assert [
            path for name in ("/tmp", "/dev/shm") for path in host.path(name).glob("pytorch-mpi*")
        ] == []


def test_plain_mpirun_on_three_hosts(cluster, node1):
    mpirun = [cluster.prefix / "bin/mpirun", "--hostfile", "hosts", "-N", "1"]
    done = succeeded(node1.run(*mpirun, cluster.prefix / "bin/python", "nccl.py", "ddp"))
    lines = sorted(line for line in done.stdout.splitlines() if line[:1].isdigit())
    assert lines == trained_on("node1", "node2", "node3")


@pytest.mark.parametrize("tool", ["ddp", pytest.param("fsdp", marks=pytest.mark.full)])
def test_torchrun_on_two_hosts_without_ssh(cluster, tool):
    with cluster.changing_all(lambda host: host.moved("/home/trainer/.ssh")):
        lines = [
            succeeded(finish(job)).stdout.strip() for job in torchrun(cluster, "nccl.py", tool)
        ]
    assert lines == trained_on("node2", "node3")
    assert_nothing_is_left(cluster)


def test_a_network_that_the_hosts_lack_is_named_on_both(cluster):
    for job in torchrun(cluster, "waiting.py", PYTORCH_MPI_NETWORK="10.9.0.0/24"):
        done = finish(job, 60)
        assert done.returncode != 0
        assert "no IPv4 address of its own on 10.9.0.0/24" in done.stderr
    assert_nothing_is_left(cluster)


def test_nothing_outlives_workers_that_are_killed_behind_a_cut_link(cluster):
    jobs = torchrun(cluster, "waiting.py")
    assert [job.stdout.readline() for job in jobs] == ["ready\n"] * 2
    with cluster.cut_off(cluster.hosts[2]):
        for host in cluster.hosts[1:]:
            theirs = [str(pid) for pid, line in host.processes().items() if "waiting.py" in line]
            host.as_root(f"kill -KILL {' '.join(theirs)}")
        assert_nothing_is_left(cluster)
    for job in jobs:
        finish(job)
