"""Shells and ssh as people have set them up."""

import time

import figures
import pytest
from test_run import AWKWARD, column, shown
from testbed import finish, succeeded
from watching import start


def assert_runs(node1):
    ranks = shown(node1.pytorch_mpi("run", "--hostfile=hosts", "show.py", *AWKWARD))
    assert column(ranks, "host") == ["node1", "node2", "node3"]
    assert column(ranks, "argv") == [AWKWARD] * 3


def in_runs(line):
    return "sh", "-ec", f"mkdir -p runs; cd runs; echo 1 >a; {line}"


@pytest.mark.parametrize(("shell", "other"), [("fish", "tcsh"), ("tcsh", "fish")])
def test_any_login_shell_will_do(cluster, node1, shell, other):
    node2, node3 = cluster.hosts[1:]
    with node1.with_login_shell(f"/usr/bin/{shell}"), node2.with_login_shell(f"/usr/bin/{other}"):
        assert_runs(node1)
        succeeded(node1.run(*in_runs(f"{node1.prefix}/bin/pytorch-mpi sync --hostfile ~/hosts")))
    assert node2.path("runs/a").read_text() == node3.path("runs/a").read_text() == "1\n"


def test_a_bashrc_may_forbid_unset_variables(cluster, node1):
    with cluster.hosts[1].with_bashrc("set -u"):
        assert_runs(node1)


def test_ssh_may_forward_a_port(node1):
    config = "/home/trainer/.ssh/config"
    write = f"printf 'LocalForward 8888 localhost:8888\\nExitOnForwardFailure yes\\n' >{config}"
    with node1.changed(write, f"rm {config}"):
        assert_runs(node1)


@pytest.mark.full
def test_a_login_that_is_only_slow_is_waited_for(cluster, node1):
    with cluster.hosts[1].with_bashrc("sleep 20"):
        sync = node1.start(*in_runs(f"{node1.prefix}/bin/pytorch-mpi sync --hostfile ~/hosts"))
        assert_runs(node1)
        succeeded(finish(sync))


@pytest.mark.timed
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("exec dash", "is stuck"),
        pytest.param("read -r answer", "is stuck", marks=pytest.mark.full),
        pytest.param("exec fish", "is stuck", marks=pytest.mark.full),
        ("exit", "has exited"),
    ],
)
def test_a_bashrc_that_never_gets_to_our_command_is_named(cluster, node1, line, cause):
    with cluster.hosts[1].with_bashrc(line):
        started = time.monotonic()
        jobs = [
            start(node1, "run", "--hostfile=hosts", "true"),
            start(node1, "doctor", "--hostfile=hosts", "--network=absent"),
        ]
        jobs += [node1.start(*in_runs(f"{node1.prefix}/bin/pytorch-mpi sync --hostfile ~/hosts"))]
        for done in map(finish, jobs):
            said = done.stdout + done.stderr
            assert (done.returncode, f"node2: its login shell {cause}" in said) == (1, True), said
            assert "~/.bashrc" in said
        figures.report("seconds until the cause is named", time.monotonic() - started, 20)
