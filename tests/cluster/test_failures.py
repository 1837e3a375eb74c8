"""A job that fails ends everywhere, and the example takes up its work again."""

import os
import pty
import re
import time
from pathlib import Path

import figures
import pytest
from crashes import WITH_CORES, keeping_cores, require_no_crash
from testbed import finish, succeeded, wait_until
from training import python
from watching import assert_ends, await_line, find, left_running, start

ENDLESS = ["run", "--hostfile", "hosts", "train_ddp.py", "--epochs", "1000000"]
# Each rank has a helper that left its process group, and neither heeds a polite signal.
STUBBORN = "trap '' INT TERM; setsid sleep 600 >/dev/null 2>&1 & echo started; sleep 600"


@pytest.mark.timed
def test_killing_a_rank_ends_the_job(cluster, node1):
    job = start(node1, *ENDLESS)
    await_line(job, "epoch 2:")
    victim = cluster.hosts[2]
    victim.as_root(f"kill -KILL {find(victim, 'train_ddp.py --epochs 1000000')}")
    assert_ends(cluster, job, time.monotonic(), 10)


@pytest.mark.timed
def test_ctrl_c_at_a_terminal_ends_the_job(cluster, node1):
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", node1.prefix / "bin/pytorch-mpi", *ENDLESS]
    job = node1.start(*command, stdin=terminal)
    await_line(job, "epoch 2:")
    os.write(keyboard, b"\x03")
    done = assert_ends(cluster, job, time.monotonic(), 10)
    os.close(keyboard), os.close(terminal)
    assert done.returncode == 130
    assert "pytorch_mpi/" not in done.stderr


@pytest.mark.timed
@pytest.mark.parametrize(("name", "status"), [("INT", 130), ("TERM", 143), ("KILL", -9)])
def test_ending_the_launcher_ends_even_stubborn_processes(cluster, node1, name, status):
    job = start(node1, "run", "--hostfile", "hosts", "sh", "-c", STUBBORN)
    for _ in cluster.hosts:
        await_line(job, "started")
    node1.as_root(f"kill -{name} {find(node1, f'hosts sh -c {STUBBORN}')}")
    assert assert_ends(cluster, job, time.monotonic(), 10).returncode == status


def test_a_warning_signal_reaches_every_rank(cluster, node1):
    script = "trap 'echo warned; exit 0' USR1; echo started; while :; do sleep 0.1; done"
    job = start(node1, "run", "--hostfile", "hosts", "sh", "-c", script)
    for _ in cluster.hosts:
        await_line(job, "started")
    # Slurm signals the agents too.
    agent = find(cluster.hosts[1], "pytorch_mpi.agent.main import main; main()")
    cluster.hosts[1].as_root(f"kill -USR1 {agent}")
    time.sleep(1)
    node1.as_root(f"kill -USR1 {find(node1, f'hosts sh -c {script}')}")
    assert succeeded(finish(job, 60)).stdout.count("warned") == 3


def test_under_nohup_the_job_outlives_the_login(cluster, node1):
    script = "echo started; sleep 3; echo finished"
    words = ["run", "--hostfile", "hosts", "sh", "-c", script]
    job = node1.start("setsid", "nohup", node1.prefix / "bin/pytorch-mpi", *words)
    for _ in cluster.hosts:
        await_line(job, "started")
    node1.as_root(f"kill -HUP -- -{find(node1, f'hosts sh -c {script}')}")
    assert succeeded(finish(job, 60)).stdout.count("finished") == 3


def test_a_crash_would_be_named_and_its_evidence_kept(cluster, node1, tmp_path):
    """The control for the next test, which once met a crash that has not come back."""
    if not Path("/proc/sys/kernel/core_pattern").read_text().startswith("core"):
        pytest.skip("this machine does not write core files into a process's folder")
    script = r"[ $(hostname) = node3 ] || exec sleep 60; printf '\377\n'; kill -SEGV $$"
    with keeping_cores(cluster):
        done = node1.pytorch_mpi("run", "--hostfile", "hosts", "sh", "-c", script)
    with pytest.raises(pytest.fail.Exception, match=r"dumped core: node3: \S*sh -c"):
        require_no_crash(cluster, done, tmp_path)
    [kept] = tmp_path.iterdir()
    assert b"\xff" in (kept / "stdout").read_bytes()
    assert list(kept.glob("node3-core*"))


@pytest.mark.timed
@pytest.mark.parametrize(
    "hosts",
    [pytest.param("node1\nnode2\nnode3\n", marks=pytest.mark.full), "node2\nnode3\n"],
    ids=["3", "2"],
)
def test_a_cut_link_ends_the_job_at_a_short_timeout_and_it_resumes(cluster, node1, hosts):
    timeout, first = 15, cluster.hosts[0 if "node1" in hosts else 1]
    words = ["run", "--hostfile", cluster.write("chosen", hosts), "--lost-after=99", "train_ddp.py"]
    endless = [*words, "--epochs", "1000000", "--timeout", str(timeout)]
    with keeping_cores(cluster):
        job = node1.start(*WITH_CORES, node1.prefix / "bin/pytorch-mpi", *endless)
        await_line(job, "epoch 2:")
    with cluster.cut_off(cluster.hosts[2]):
        cut_at = time.monotonic()
        done = finish(job, timeout + 60)
        ended_after = time.monotonic() - cut_at
        wait_until(lambda: not left_running(cluster), 30)
    figures.report("seconds past the time-out", ended_after - timeout, 12)
    require_no_crash(cluster, done)
    assert timeout - 1 < ended_after
    assert done.returncode != 0
    assert "timed out" in done.stderr
    assert "on node3, does not answer" in done.stderr
    assert re.findall(r"error: (\S+) stopped answering", done.stderr) == ["node3"]
    if first is not node1:
        return

    load = "import torch; load = lambda name: torch.load(f'runs/{name}/checkpoint.pt');"
    stopped_at = int(python(first, "-c", load + "print(load('ddp')['epoch'])"))
    words += ["--epochs", str(stopped_at + 3)]
    resumed = succeeded(node1.pytorch_mpi(*words))
    assert f"starting after epoch {stopped_at}\n" in resumed.stdout
    # Training afresh would arrive at the same weights.
    epochs = re.findall(r"(?m)^epoch (\d+):", resumed.stdout)
    assert epochs == [str(stopped_at + more) for more in (1, 2, 3)]
    succeeded(node1.pytorch_mpi(*words, "--output", "runs/unbroken"))
    both = "load('ddp')['model'], load('unbroken')['model']"
    python(first, "-c", load + f"torch.testing.assert_close({both}, rtol=0, atol=0)")
