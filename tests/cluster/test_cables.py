"""Hosts with cables between them, beside a slow management network."""

import json
import re
from contextlib import ExitStack, contextmanager
from statistics import median

import figures
import pytest
from test_doctor import examine
from test_run import column, shown
from test_stopping import signal_launcher
from testbed import finish, succeeded, wait_until
from watching import Log, await_silence

SHAPER = "root tbf rate {}mbit burst 70kb limit 4mb"
TRIANGLE = ["12a", "12b", "23a", "23b", "13a", "13b"]
UCX = ["UCX_NET_DEVICES", "UCX_IB_ROCE_LOCAL_SUBNET", "OMPI_MCA_pml"]
STOPPED = """
import signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("mpi")
rank = dist.get_rank()
{}
dist.barrier()
print("started", flush=True)
time.sleep(600)
"""


@contextmanager
def cabled(cluster, *cables, rate=200):
    """The cable 12a joins the first two hosts, and both call their end c12a."""
    with ExitStack() as changes:
        for host in cluster.hosts:
            shape = f"tc qdisc add dev {host.interface} {SHAPER.format(50)}"
            changes.enter_context(host.changed(shape, f"tc qdisc delete dev {host.interface} root"))
        for subnet, cable in enumerate(cables):
            ends = [cluster.hosts[int(digit) - 1] for digit in cable[:2]]
            name = f"c{cable}"
            # Only this machine sees both hosts' processes.
            cluster.on_switch(
                f"ip link add {name} netns {ends[0].pid} type veth peer {name} netns {ends[1].pid}"
            )
            changes.callback(ends[0].as_root, f"ip link delete {name}")
            for digit, host in zip(cable[:2], ends, strict=True):
                host.as_root(
                    f"ip address add 10.80.{subnet}.{digit}/24 dev {name}; ip link set {name} up;"
                    f"tc qdisc add dev {name} {SHAPER.format(rate)}"
                )
            for host in ends:
                wait_until(lambda: "state UP" in host.as_root(f"ip link show {name}"))  # noqa: B023
        yield


def with_rdma(cluster, link_layer, ports):
    """The ports exist only in /sys. `ports(host)` gives each one's device and interface."""

    def change(host):
        script = "mount -t tmpfs tmpfs /sys/class"
        for device, interface in ports(host):
            port = f"/sys/class/infiniband/{device}/ports/1"
            script += f"; mkdir -p {port}/gid_attrs/ndevs; cd {port}; echo '4: ACTIVE' >state"
            script += f"; echo {interface} >gid_attrs/ndevs/0; echo {link_layer} >link_layer"
        return host.changed(script, "umount /sys/class")

    return cluster.changing_all(change)


def with_silent(host, program):
    path = f"bin/{program}"
    return host.edited_environment(f"rm {path}; echo '#!/bin/sh' >{path}; chmod +x {path}")


def own_cables(host):
    return [f"c{cable}" for cable in TRIANGLE if host.name[-1] in cable]


def run(host, *words, hosts="hosts"):
    return shown(host.pytorch_mpi("run", "--hostfile", hosts, *words))


def links_of(report, host):
    seen = (each for each in report["observations"] if each["host"] == host)
    return {each["result"].split()[0]: each["result"] for each in seen if each["check"] == "link"}


@pytest.mark.alone
def test_a_triangle_of_cables_carries_the_job(cluster, node1):
    with cabled(cluster, *TRIANGLE):
        ranks = run(node1, "count_bytes.py")
    for host, sent in zip(cluster.hosts, column(ranks, "sent"), strict=True):
        shares = [sent[name] for name in own_cables(host)]
        assert sum(shares) == pytest.approx(4 / 3, rel=0.05)
        assert min(shares) > 0.1
        assert sent[host.interface] < 0.005


@pytest.mark.alone
@pytest.mark.parametrize("launcher", ["run", "torchrun"])
def test_a_line_of_cables_carries_the_job_through_its_middle_host(cluster, node1, launcher):
    torchrun = [cluster.prefix / "bin/torchrun", "--nnodes=3", "--master-addr=node1"]
    with cabled(cluster, "13a", "23a"):
        if launcher == "run":
            ranks = run(node1, "count_bytes.py")
        else:
            hosts = enumerate(cluster.hosts)
            jobs = [
                host.start(*torchrun, f"--node-rank={n}", "count_bytes.py") for n, host in hosts
            ]
            ranks = [json.loads(succeeded(finish(job)).stdout) for job in jobs]
    for host, sent in zip(cluster.hosts, column(ranks, "sent"), strict=True):
        assert sent.pop(host.interface) < 0.005
        shares = [share for name, share in sent.items() if name in own_cables(host)]
        assert shares == pytest.approx([4 / 3] * (2 if host.name == "node3" else 1), rel=0.06)


def stop_on_a_line(cluster, node1, source):
    with cabled(cluster, "12a", "23a"):
        log = Log(node1, "run", "--hostfile=hosts", "python", "-c", STOPPED.format(source))
        wait_until(lambda: str(log).count("started") == 3)
        signal_launcher(node1, "TERM")
        assert log.finish() == 143
        await_silence(cluster)
    assert "Raise --grace." not in str(log)
    return str(log)


def test_a_rank_that_has_saved_goes_on_relaying_for_the_others(cluster, node1):
    source = """
def save(*_):
    if rank != 1:
        time.sleep(2)
        tensor = torch.full([1 << 20], rank)
        dist.send(tensor, 0) if rank else dist.recv(tensor, 2)
        print("saved", tensor.sum().item() >> 20, flush=True)
    sys.exit()
signal.signal(signal.SIGTERM, save)
"""
    assert stop_on_a_line(cluster, node1, source).count("saved 2") == 2


def test_a_relay_lets_its_rank_save_while_the_others_die_of_the_signal(cluster, node1):
    source = """
def save(*_):
    time.sleep(4)
    print("saved alone", flush=True)
    sys.exit()
if rank == 1:
    signal.signal(signal.SIGTERM, save)
"""
    assert "saved alone" in stop_on_a_line(cluster, node1, source)


@pytest.mark.alone
@pytest.mark.timed
def test_two_links_between_two_hosts_add_up(cluster, node1):
    pair = cluster.write("pair", "node1\nnode2\n")
    with cabled(cluster, "12a", "12b"):
        both = run(node1, "count_bytes.py", hosts=pair)[0]
        one = run(node1, "--network", "c12a", "count_bytes.py", hosts=pair)[0]
    assert [both["sent"]["c12a"], both["sent"]["c12b"]] == pytest.approx([0.5, 0.5], abs=0.06)
    assert [one["sent"]["c12a"], one["sent"]["c12b"]] == pytest.approx([1, 0], abs=0.06)
    figures.report("time over one link's", median(both["seconds"]) / median(one["seconds"]), 0.59)


def test_a_host_whose_code_differs_by_a_byte_keeps_its_cables(cluster, node1):
    edit = "echo >>$(ls lib/python3.??/site-packages/pytorch_mpi/errors.py)"
    with (
        cabled(cluster, "12a", "23a", "13a"),
        cluster.hosts[2].edited_environment(edit),
        with_rdma(cluster, "Ethernet", lambda host: [(c, c) for c in own_cables(host)]),
    ):
        ranks = run(node1, "show.py", "UCX_NET_DEVICES")
    assert column(ranks, "UCX_NET_DEVICES") == ["c12a:1,c13a:1", "c12a:1,c23a:1", "c23a:1,c13a:1"]


@pytest.mark.full
def test_under_plain_mpirun_each_rank_reaches_the_store_by_its_own_cable(cluster, node1):
    source = """
import torch.distributed as dist
dist.init_process_group("mpi")
dist.distributed_c10d._get_default_store().set(f"{dist.get_rank()}", "here")
print(dist.distributed_c10d._get_default_store().get("2").decode())
"""
    mpirun = [cluster.prefix / "bin/mpirun", "--hostfile", "hosts", "-N", "1"]
    mpirun += ["--mca", "btl_tcp_if_include", "10.80.0.0/16"]
    mpirun += ["-x", "OMPI_MCA_reachable_weighted_same_subnet_only=1"]
    mpirun += ["--prtemca", "oob_tcp_addresses", "10.77.0.1,10.77.0.2,10.77.0.3"]
    mpirun += ["--prtemca", "oob_tcp_static_ipv4_ports", "7000"]
    rule = "add rule inet t in iifname lan1 tcp dport != 7000 tcp flags == syn reject"
    with cabled(cluster, "12a", "23a", "13a"), node1.firewall(rule):
        done = succeeded(node1.run(*mpirun, cluster.prefix / "bin/python", "-c", source))
    assert done.stdout.count("here") == 3


def test_a_dead_cable_is_passed_over(cluster, node1):
    rule = "add rule inet t in iifname c12a ct state new reject"
    with cabled(cluster, "12a", "23a", "13a"), cluster.hosts[1].firewall(rule):
        done = node1.pytorch_mpi(
            "run", "--hostfile", "hosts", "show.py", "OMPI_MCA_btl_tcp_if_include"
        )
    used = [set(each.split(",")) for each in column(shown(done), "OMPI_MCA_btl_tcp_if_include")]
    assert used == [{"c13a", "lan1"}, {"c23a", "lan2"}, {"c13a", "c23a", "lan3"}]
    assert re.match(r"warning: node2: TCP port .* of 10.80.0.2 is blocked for node1", done.stderr)


def test_a_triangle_is_left_alone_if_one_hosts_mpi_cannot_keep_to_subnets(cluster, node1):
    with cabled(cluster, "12a", "23a", "13a"):
        with with_silent(cluster.hosts[2], "ompi_info"):
            ranks = run(node1, "show.py", "OMPI_MCA_btl_tcp_if_include")
        assert column(ranks, "OMPI_MCA_btl_tcp_if_include") == ["lan1", "lan2", "lan3"]
        ranks = run(node1, "--transport", "ucx", "show.py", "UCX_NET_DEVICES")
        assert column(ranks, "UCX_NET_DEVICES") == ["lan1", "lan2", "lan3"]


@pytest.mark.alone
@pytest.mark.timed
def test_the_doctor_lists_every_link_with_its_rate(cluster, node1):
    with cabled(cluster, "12a", "23a", "13a"):
        report = examine(node1, "--hostfile", "hosts")
    assert report["findings"] == []
    (cabling,) = (each["result"] for each in report["observations"] if each["check"] == "cabling")
    assert cabling == "a ring, node1 - node2 - node3 - node1"
    links = links_of(report, "node2")
    assert links.keys() == {"lan2", "c12a", "c23a"}
    for name, rate, use in ("lan2", 50, "not used"), ("c12a", 200, "used"), ("c23a", 200, "used"):
        found = re.fullmatch(rf".*, (\d+) Mb/s over TCP from node\d, {use}", links[name])
        assert 0 < int(found[1]) < 1.3 * rate
        figures.report(f"share of {name}'s rate that is missed", 1 - int(found[1]) / rate, 0.3)


@pytest.mark.alone
@pytest.mark.parametrize(
    ("hosts", "options", "remedy"),
    [
        ("node1\nnode2\n", ["--network", "10.77.0.0/24"], "--network 10.80.0.0/24"),
        ("node1\nnode2\nnode3\n", [], "Cable all the hosts"),
    ],
)
def test_the_doctor_says_when_a_job_would_take_a_slower_link(
    cluster, node1, hosts, options, remedy
):
    with cabled(cluster, "12a"):
        report = examine(node1, "--hostfile", cluster.write("some", hosts), *options)
    (finding,) = report["findings"]
    assert finding["severity"] == "warning"
    assert re.match(r"a job would take 10.77.0.0/24 at \d\d Mb/s, although c", finding["cause"])
    assert remedy in finding["remedy"]


def test_sparks_get_both_halves_of_every_cabled_port(cluster, node1):
    def ports(host):
        return [(f"roce_{name}", name) for name in own_cables(host)]

    with cabled(cluster, *TRIANGLE), with_rdma(cluster, "Ethernet", ports):
        three = run(node1, "show.py", *UCX, "GLOO_SOCKET_IFNAME")
        two = run(node1, "show.py", *UCX, hosts=cluster.write("pair", "node1\nnode2\n"))
    for host, facts in zip(cluster.hosts, three, strict=True):
        assert set(facts["UCX_NET_DEVICES"].split(",")) == {f"{name}:1" for name, _ in ports(host)}
        assert facts["GLOO_SOCKET_IFNAME"] == host.interface
    assert column(two, "UCX_NET_DEVICES") == ["roce_c12a:1,roce_c12b:1"] * 2
    assert {(facts[UCX[1]], facts[UCX[2]]) for facts in three + two} == {("y", "ucx")}


def test_sparks_that_have_no_cable_to_each_other_also_get_the_management_port(cluster, node1):
    def ports(host):
        return [(f"roce_{name}", name) for name in ("c12a", "c23a") if host.name[-1] in name]

    with cabled(cluster, "12a", "23a"), with_rdma(cluster, "Ethernet", ports):
        ranks = run(node1, "show.py", *UCX)
    devices = ["roce_c12a:1,lan1", "roce_c12a:1,roce_c23a:1,lan2", "roce_c23a:1,lan3"]
    assert column(ranks, "UCX_NET_DEVICES") == devices
    assert {(facts[UCX[1]], facts[UCX[2]]) for facts in ranks} == {("y", "ucx")}


def test_infiniband_is_not_given_up_for_cables_that_need_relays(cluster, node1):
    def roce(host):
        script = ""
        for name in (name for name in ("c12a", "c23a") if host.name[-1] in name):
            port = f"/sys/class/infiniband/{name}/ports/1"
            script += f"cp -r /sys/class/infiniband/mlx5_0 /sys/class/infiniband/{name};"
            script += f"echo {name} >{port}/gid_attrs/ndevs/0; echo Ethernet >{port}/link_layer;"
        return host.changed(script, "true")

    infiniband = with_rdma(cluster, "InfiniBand", lambda _: [("mlx5_0", "")])
    with cabled(cluster, "12a", "23a"), infiniband, cluster.changing_all(roce):
        assert column(run(node1, "show.py", *UCX), "UCX_NET_DEVICES") == ["mlx5_0:1"] * 3


def test_infiniband_is_used_unless_the_user_chooses_otherwise(cluster, node1):
    def chosen(*options):
        facts = run(node1, *options, "show.py", *UCX)[1]
        return facts["OMPI_MCA_pml"], facts["UCX_NET_DEVICES"]

    with with_rdma(cluster, "InfiniBand", lambda host: [(f"mlx5_{host.name[-1]}", "")]):
        assert chosen() == chosen("--transport", "ucx") == ("ucx", "mlx5_2:1")
        assert (
            chosen("--transport", "tcp") == chosen("--network", "10.77.0.0/24") == ("ob1", "lan2")
        )
        assert chosen("-x", "UCX_NET_DEVICES=own") == ("ob1", "own")
        with with_silent(cluster.hosts[2], "ucx_info"):
            assert chosen() == ("ob1", "lan2")
        cluster.hosts[2].as_root("echo '2: INIT' >/sys/class/infiniband/mlx5_3/ports/1/state")
        assert chosen() == ("ob1", "lan2")
