"""The doctor, on hosts that are healthy and on hosts that are broken for real."""

import json
import re
import shutil
import time

import figures
import pytest
from testbed import succeeded
from watching import await_silence

KEYS = "/home/trainer/.ssh"


def examine(host, *options, env=None):
    done = host.pytorch_mpi("doctor", "--json", *options, env=env)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["healthy"] else 1)
    assert report["healthy"] == all(each["severity"] == "warning" for each in report["findings"])
    return report


def only_fault(report):
    [finding] = report["findings"]
    assert finding["severity"] == "fault"
    return finding


def assert_finds(cluster, host, cause, remedy, env=None):
    started = time.monotonic()
    report = examine(cluster.hosts[0], "--hostfile", "hosts", env=env)
    figures.report("seconds until the fault is named", time.monotonic() - started, 30)
    finding = only_fault(report)
    assert finding["host"] == host
    assert re.search(cause, finding["cause"])
    assert remedy in finding["remedy"]


def results(report, check):
    return {
        each["host"]: each["result"] for each in report["observations"] if each["check"] == check
    }


def test_a_healthy_cluster_has_no_findings(cluster, node1):
    report = examine(node1, "--hostfile", "hosts", env={"HF_TOKEN": "hf_not_for_reports"})
    assert (report["healthy"], report["findings"]) == (True, [])
    for host in cluster.hosts:
        assert results(report, "network")[host.name].startswith(f"{host.interface} {host.address}")
        for check in ("PyTorch", "MPI", "UCX"):
            assert f", {cluster.prefix}/lib/" in results(report, check)[host.name]
    assert re.match(
        r"right on 3 ranks over tcp; [1-9][\d,]* MB/s", results(report, "all-reduce")["node1"]
    )
    assert "hf_not_for_reports" not in json.dumps(report)
    await_silence(cluster)


def test_one_healthy_machine(node1):
    report = succeeded(node1.pytorch_mpi("doctor")).stdout
    assert re.search(r"all-reduce +right on 2 ranks over shared memory", report)
    assert re.search(r"CUDA-aware MPI +not tried", report)
    assert report.startswith(succeeded(node1.pytorch_mpi("--version")).stdout)
    assert report.endswith("\nNo faults found.\n")


def test_a_secret_in_a_hosts_output_is_not_quoted(cluster):
    with cluster.hosts[1].with_bashrc("echo bad hf_not_for_reports; exit 1"):
        env = {"HF_TOKEN": "hf_not_for_reports"}
        assert_finds(cluster, "node2", r"has exited \(bad \$HF_TOKEN\)", "~/.bashrc", env)


def test_a_refused_key(cluster):
    with cluster.hosts[1].moved(f"{KEYS}/authorized_keys"):
        assert_finds(cluster, "node2", "ssh refused your key", "ssh-copy-id node2")


def test_an_unknown_host_key(cluster, node1):
    known = f"cd {KEYS}; cp known_hosts kept; sed -i 's/^[^ ]*/node2/' known_hosts"
    with node1.changed(known, f"cd {KEYS}; cat kept >known_hosts"):
        assert_finds(cluster, "node3", "host key is not known", "ssh node3 true")


@pytest.mark.timed
def test_a_host_that_is_down(cluster):
    with cluster.cut_off(cluster.hosts[2]):
        assert_finds(cluster, "node3", "down or unreachable", "power, cable")


@pytest.mark.timed
@pytest.mark.parametrize(
    ("rule", "blocked"),
    [("!= 22 drop", r"2\d{4}, 10\d\d, \d+"), ("1024-1100 reject", r"10\d\d")],
    ids=["all", "those of MPI"],
)
def test_a_blocked_port(cluster, rule, blocked):
    ports, action = rule.rsplit(maxsplit=1)
    rule = f"add rule inet t in iifname lan2 tcp dport {ports} tcp flags == syn {action}"
    with cluster.hosts[1].firewall(rule):
        cause = rf"TCP port {blocked} of 10.77.0.2 is blocked for node1, node3 \("
        assert_finds(cluster, "node2", cause, "ufw allow from 10.77.0.0/24")


def test_a_missing_environment(cluster):
    prefix = cluster.prefix
    with cluster.hosts[2].changed(f"mount -t tmpfs tmpfs {prefix}", f"umount {prefix}"):
        assert_finds(cluster, "node3", "the environment is missing", f"environment at {prefix}")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            "mv conda-meta/openmpi-*.json conda-meta/openmpi-5.0.8-h0_1.json",
            "openmpi is 5.0.8 h0_1",
        ),
        (
            "echo >>$(ls lib/python3.??/site-packages/pytorch_mpi/errors.py)",
            "pytorch-mpi's code is",
        ),
        (
            "sed -i 's/^Version: .*/Version: 9/' lib/python3.??/site-packages/mpi4py-*/METADATA",
            "Python's mpi4py is 9",
        ),
    ],
    ids=["package", "code", "pip"],
)
def test_a_different_build(cluster, edit, cause):
    with cluster.hosts[1].edited_environment(edit):
        assert_finds(cluster, "node2", f"different build from node1: {cause}", "same packages")


@pytest.mark.parametrize("folder", ["/home/trainer", "/tmp"])
def test_a_full_disk(cluster, folder):
    disk = "/home" if "home" in folder else folder
    fill = f"mount -o remount,size=8m {disk}; ! cat /dev/zero >{folder}/filler"
    with cluster.hosts[2].changed(fill, f"rm {folder}/filler; mount -o remount,size=2g {disk}"):
        assert_finds(cluster, "node3", f"the disk of {folder} is full", "Delete files")


@pytest.mark.parametrize("address", ["localhost", "172.17.0.1", "node2"])
def test_a_wrong_master_addr(cluster, address):
    assert_finds(cluster, "node1", f"MASTER_ADDR is {address}", "Unset", {"MASTER_ADDR": address})


def test_two_hosts_of_one_name(cluster):
    with cluster.hosts[2].changed("hostname node2", "hostname node3"):
        assert_finds(cluster, "node3", "calls itself node2", "hostnamectl")


@pytest.mark.timed
@pytest.mark.full
def test_a_login_that_hangs(cluster):
    with cluster.hosts[1].with_bashrc("sleep 600"):
        assert_finds(cluster, "node2", "login shell is stuck or slow", "ssh node2 echo ok")


def test_what_stays_open_is_named(cluster, node1):
    """The wrong MASTER_ADDR spares the trial job."""
    path = "bin/ompi_info"
    with cluster.hosts[1].edited_environment(f"rm {path}; cp /bin/true {path}"):
        found = results(
            examine(node1, "--hostfile=hosts", env={"MASTER_ADDR": "node3"}), "open ports"
        )
    assert ["this Open MPI" in text for text in found.values()] == [False, True, False]
    assert all("the store of torchrun" in text for text in found.values())


def test_another_mpirun_first_on_path(cluster, node1):
    with node1.changed("mkdir /tmp/mpich; cp /bin/true /tmp/mpich/mpirun", "rm -r /tmp/mpich"):
        env = {"PATH": f"/tmp/mpich:{cluster.prefix}/bin:/usr/bin"}
        report = examine(node1, env=env)
    [finding] = report["findings"]
    assert (report["healthy"], finding["severity"]) == (True, "warning")
    assert "shadows ours: `mpirun` is /tmp/mpich" in finding["cause"]
    assert f"{cluster.prefix}/bin/mpirun" in finding["remedy"]


def test_a_variable_that_leads_to_another_mpi(node1):
    report = examine(node1, env={"OPAL_PREFIX": "/opt/hpcx/ompi"})
    [finding] = report["findings"]
    assert (report["healthy"], finding["severity"]) == (True, "warning")
    assert finding["cause"].startswith("OPAL_PREFIX is /opt/hpcx/ompi")
    assert "unset OPAL_PREFIX" in finding["remedy"]


def test_another_mpi_library(cluster, node1):
    other = shutil.copy(cluster.prefix / "lib/libmpi.so.40", cluster.scratch)
    env = {"LD_PRELOAD": other, "LD_LIBRARY_PATH": f"{cluster.prefix}/lib"}
    finding = only_fault(examine(node1, env=env))
    assert f"shadows ours: {other} is loaded" in finding["cause"]


def test_a_missing_library(cluster, node1):
    hosts = cluster.write("two", "node1\nnode2\n")
    with cluster.hosts[1].edited_environment("rm lib/libtorch_cpu.so"):
        finding = only_fault(examine(node1, "--hostfile", hosts))
    assert finding["host"] == "node2"
    assert finding["cause"] == "the library libtorch_cpu.so is missing"


def test_a_trial_job_that_hangs_is_ended(cluster, node1):
    torch = "lib/python3.??/site-packages/torch/__init__.py"
    with node1.edited_environment(f"echo 'import time; time.sleep(600)' >$(ls {torch})"):
        finding = only_fault(examine(node1, "--timeout", "2"))
    assert "did not finish in 2 s" in finding["cause"]
    await_silence(cluster)


def test_a_small_dev_shm_draws_a_warning(cluster, node1):
    with node1.changed("mount -o remount,size=64m /dev/shm", "mount -o remount,size=2g /dev/shm"):
        report = examine(node1)
    [finding] = report["findings"]
    assert (report["healthy"], finding["severity"]) == (True, "warning")
    assert "--shm-size" in finding["remedy"]
