"""What `serve` finds out before it copies anything. test_serving.py runs vLLM itself."""

import re

import llama
import pytest
from testbed import HOME, succeeded


@pytest.fixture(autouse=True)
def model(cluster, node1):
    llama.write(node1.path("llama"))
    yield
    for host in cluster.hosts:
        host.as_root(f"rm -rf {HOME}/llama {HOME}/packages")


def pretend_vllm(hosts, version="0.32.0+cpu"):
    for host in hosts:
        host.path(f"packages/vllm-{version}.dist-info").mkdir(parents=True)


def serve(host, *options):
    variables = {"PYTHONPATH": f"{HOME}/packages"}
    return host.pytorch_mpi("serve", "llama", "--hostfile=hosts", *options, env=variables)


def test_a_model_that_does_not_fit_is_refused_before_it_is_copied(cluster, node1):
    pretend_vllm(cluster.hosts)
    with cluster.changing_all(lambda host: host.with_memory(6.5)):
        done = serve(node1, "--detach")
    assert (done.returncode, done.stdout) == (1, "")
    assert "does not fit: its weights take 16.1 GB" in done.stderr
    assert "room for node1 4.4 GB, node2 5.0 GB, node3 5.0 GB" in done.stderr
    assert not any(host.path("llama").exists() for host in cluster.hosts[1:])


def test_a_host_without_vllm_is_told_where_its_board_gets_one(cluster, node1):
    pretend_vllm(cluster.hosts[:2])
    node3 = cluster.hosts[2]
    assert "node3 has no vLLM in this environment\n  It has no GPU" in serve(node1).stderr
    jetson = "mkdir /run/l4t; touch /run/l4t/nv_tegra_release"
    jetson += "; mount -t overlay -o lowerdir=/run/l4t:/etc overlay /etc"
    with node3.changed(jetson, "umount --lazy /etc; rm -r /run/l4t"):
        done = serve(node1)
    assert done.returncode == 1 and "vllm:latest-jetson-orin" in done.stderr
    pretend_vllm([node3], "0.36.0+cpu")
    assert "node2 0.32.0+cpu on the CPU, node3 0.36.0+cpu on the CPU" in serve(node1).stderr


def test_an_address_that_the_first_host_cannot_take_is_refused(cluster, node1):
    pretend_vllm(cluster.hosts)
    with cluster.changing_all(lambda host: host.with_memory(20)):
        for options, message in (
            (["--port=2222"], "port 2222 of 127.0.0.1: Address already in use"),
            (["--host=10.77.0.2"], "port 8000 of 10.77.0.2: Cannot assign requested address"),
        ):
            done = serve(node1, *options)
            assert done.returncode == 1 and f"node1 cannot listen on {message}" in done.stderr
    assert not any(host.path("llama").exists() for host in cluster.hosts[1:])


@pytest.mark.alone
def test_the_split_follows_the_measured_links(cluster, node1):
    pretend_vllm(cluster.hosts)
    llama.write(node1.path("llama"), num_hidden_layers=200)
    options = ["-n", "2", "--dry-run"]
    with cluster.changing_all(lambda host: host.with_memory(20)):
        assert "runs as tensor parallelism over 2" in succeeded(serve(node1, *options)).stderr
        with cluster.delayed_network("10.78.0", 4000, "100mbit"):
            said = succeeded(serve(node1, *options, "--network=10.78.0.0/24")).stderr
    found = re.search(r"as a pipeline of 2 stages, since on links of (\d+) \S+ with (\S+) ms", said)
    assert 60 < int(found[1]) < 110 and 4 <= float(found[2]) < 6
