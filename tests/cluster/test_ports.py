"""Where a job listens, on hosts that also have a network which it does not use."""

import re

import pytest
from test_torchrun import torchrun
from testbed import succeeded
from watching import await_line, start

WORKING = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("mpi")
dist.distributed_c10d._get_default_store().add("ranks", 1)
dist.all_reduce(torch.ones(1 << 18))
if dist.get_rank() == 0:
    print("ready", dist.distributed_c10d._get_default_store().add("ranks", 0), flush=True)
time.sleep(600)
"""
# It asks for the job's variables, with the socket's name in place of the job's id.
STRANGER = """
import socket, sys
from pytorch_mpi.cluster import protocol, records
line = socket.socket(socket.AF_UNIX)
line.connect("\\0" + sys.argv[1])
line.sendall(protocol.encode(sys.argv[1][-16:]) + protocol.encode(records.Event("joined")))
print(len(line.recv(99)))
"""


@pytest.fixture(scope="module", autouse=True)
def wifi(testbed):
    testbed.add_network("wifi", "10.99.0")
    for host in testbed.hosts:
        host.path("working.py").write_text(WORKING)
    yield
    testbed.remove_network("wifi")


def listeners(host):
    """Return the test user's, each as its program, address and port."""
    rows = re.findall(r'(\S+):(\d+) +\S+ +users:\(\("(.+?)",pid=(\d+)', host.as_root("ss -Hltnup"))
    own = host.processes()
    return [(name, address, port) for address, port, name, pid in rows if int(pid) in own]


def addresses(host, but_port=None):
    return {address for _, address, port in listeners(host) if port != but_port}


@pytest.mark.parametrize("transport", ["tcp", pytest.param("ucx", marks=pytest.mark.full)])
def test_run_listens_only_on_the_jobs_network(cluster, node1, transport):
    options = ["--hostfile=hosts", "--network=10.77.0.0/24", f"--transport={transport}"]
    await_line(start(node1, "run", *options, "working.py"), "ready 3")
    for host in cluster.hosts:
        assert addresses(host) == {"127.0.0.1", host.address}
        outside = {name for name, address, _ in listeners(host) if address == host.address}
        assert {name[:4] for name in outside} == {"prte", "pyth"}


@pytest.mark.full
def test_a_launcher_without_a_rank_keeps_to_the_named_network_too(cluster, node1):
    options = ["--hostfile", cluster.write("others", "node2\nnode3\n"), "--network=10.99.0.0/24"]
    await_line(start(node1, "run", *options, "working.py"), "ready 2")
    for number, host in enumerate(cluster.hosts, start=1):
        assert addresses(host) == {"127.0.0.1", f"10.99.0.{number}"}


def test_torchruns_workers_listen_only_on_the_jobs_network(cluster):
    jobs = torchrun(cluster, "working.py", PYTORCH_MPI_NETWORK="10.77.0.0/24")
    await_line(jobs[0], "ready 2")
    for host in cluster.hosts[1:]:
        # That one is torchrun's own store.
        assert addresses(host, but_port="29500") == {"127.0.0.1", host.address}


def test_plain_mpirun_keeps_the_ranks_and_the_store_to_the_network_that_it_is_given(cluster, node1):
    mpirun = [cluster.prefix / "bin/mpirun", "--host", "node1,node2"]
    mpirun += ["--mca", "btl_tcp_if_include", "10.99.0.0/24"]
    mpirun += ["--prtemca", "oob_tcp_addresses", "10.99.0.1,10.99.0.2"]
    await_line(node1.start(*mpirun, cluster.prefix / "bin/python", "working.py"), "ready 2")
    for number, host in enumerate(cluster.hosts[:2], start=1):
        assert addresses(host) == {"127.0.0.1", f"10.99.0.{number}"}


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("pytorch-mpi run -n 2", 2),
        ("mpirun -n 2", 2),
        pytest.param("mpirun -n 2 --mca pml ucx", 2, marks=pytest.mark.full),
        pytest.param(
            "torchrun --master-port=29500 --nproc-per-node=2 --no-python", 2, marks=pytest.mark.full
        ),
        ("", 1),
    ],
)
def test_a_job_on_one_machine_listens_on_loopback_only(cluster, node1, launcher, ranks):
    env = {"PATH": f"{cluster.prefix}/bin:/usr/bin"}
    await_line(
        node1.start("env", *launcher.split(), "python", "working.py", env=env), f"ready {ranks}"
    )
    assert addresses(node1, but_port="29500") == {"127.0.0.1"}


def test_an_agents_socket_answers_no_stranger(cluster, node1):
    """Not even one of the same user. Its TCP ports are tried in tests/launcher/agent."""
    script = "echo started; until [ -e runs ]; do sleep 0.1; done"
    job = start(node1, "run", "-n", "1", "sh", "-c", script)
    await_line(job, "started")
    [name] = re.findall(r"@(pytorch-mpi-\w+)", node1.as_root("ss -Hlx"))
    assert succeeded(node1.run(cluster.prefix / "bin/python", "-c", STRANGER, name)).stdout == "0\n"
    node1.path("runs").touch()
    assert job.wait(60) == 0
