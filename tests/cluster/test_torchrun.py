"""A script that says "nccl", started as its author would have."""

import time

import figures
import pytest
from testbed import HERE, finish, succeeded, wait_until
from watching import await_line, await_silence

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


def test_a_gloo_group_connects_where_each_hosts_name_is_on_loopback(cluster):
    source = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
total = torch.ones(1)
gloo = dist.new_group(backend="gloo")
dist.all_reduce(total, group=gloo)
# Otherwise Gloo's thread can let go of the tensor while Python exits, and abort.
dist.destroy_process_group(gloo)
del gloo
print(total.item())
"""
    command = ["--no-python", cluster.prefix / "bin/python", "-c", source]
    with cluster.changing_all(lambda host: host.naming_itself_on_loopback()):
        assert [succeeded(finish(job)).stdout for job in torchrun(cluster, *command)] == [
            "2.0\n"
        ] * 2


@pytest.mark.timed
def test_a_host_that_is_cut_off_ends_the_workers_on_both_sides(cluster):
    jobs = torchrun(cluster, "waiting.py")
    assert [job.stdout.readline() for job in jobs] == ["ready\n"] * 2

    def workers():
        lines = (line for host in cluster.hosts for line in host.processes().values())
        return [line for line in lines if line.endswith("-u waiting.py")]

    assert len(workers()) == 2
    with cluster.cut_off(cluster.hosts[2]):
        cut_at = time.monotonic()
        wait_until(lambda: not workers(), 60)
        figures.report("seconds until the workers have ended", time.monotonic() - cut_at, 15)
    for job, lost in zip(jobs, ("node3", "node2"), strict=True):
        done = finish(job)
        assert (done.returncode, f"error: {lost} stopped answering" in done.stderr) == (1, True)
    assert_nothing_is_left(cluster)


@pytest.mark.full
def test_an_elastic_job_goes_on_without_a_host_that_is_cut_off(cluster):
    source = """
import time, torch, torch.distributed as dist
dist.init_process_group("nccl")
while True:
    total = torch.ones(1)
    dist.all_reduce(total)
    print("ranks", int(total), flush=True)
    time.sleep(1)
"""
    command = [cluster.prefix / "bin/torchrun", "--nnodes=2:3", "--max-restarts=3", "--rdzv-id=1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=node1"]
    command += ["--no-python", cluster.prefix / "bin/python", "-c", source]
    jobs = [host.start(*command) for host in cluster.hosts]
    for job in jobs:
        await_line(job, "ranks 3")
    with cluster.cut_off(cluster.hosts[2]):
        for job in jobs[:2]:
            await_line(job, "ranks 2")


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


def test_where_only_some_hosts_are_jetsons_all_of_them_name_nccl(cluster, node1):
    """Otherwise one whose PyTorch has none would take Gloo, and the others would wait for it."""
    source = """
import os, torch.distributed as dist
dist.init_process_group("nccl" if dist.is_nccl_available() else "gloo")
os.write(1, f"{dist.get_backend()} {dist.group.WORLD.name()}\\n".encode())
dist.destroy_process_group()
"""
    for host in cluster.hosts:
        host.path("falling_back.py").write_text(source)
    words = ["run", "--hostfile", cluster.write("two", "node1\nnode2\n"), "falling_back.py"]
    as_jetson = "mkdir /tmp/etc && touch /tmp/etc/nv_tegra_release && "
    as_jetson += "mount -t overlay -o lowerdir=/tmp/etc:/etc overlay /etc"
    with cluster.hosts[1].changed(as_jetson, "umount -l /etc && rm -r /tmp/etc"):
        assert succeeded(node1.pytorch_mpi(*words)).stdout.count("nccl mpi\n") == 2
