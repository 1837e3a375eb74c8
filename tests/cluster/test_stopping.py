"""Ranks that handle a signal get time to save."""

import json
import os
import pty
import re
import time

import figures
import pytest
from testbed import succeeded, wait_until
from training import assert_trained_like_one_process, losses, python
from watching import Log, assert_ends, await_line, await_silence

# Rank 0 saves for long, and the others leave before it in each way that programs do.
SAVING = """
import os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("mpi")
rank = dist.get_rank()
def save(*_):
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    if rank == 1:
        sys.exit(143)
    if rank == 2:
        time.sleep(3)
        raise RuntimeError("told to stop")
    for _ in range(10):
        time.sleep(1)
        next(batches)
    print("saved", total.item(), flush=True)
    sys.exit()
signal.signal(signal.SIGTERM, save)
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
print("started", flush=True)
time.sleep(600)
"""
ENDLESS_HANDLER = "trap 'echo handling; sleep 600' INT TERM; echo started; sleep 600"


def signal_launcher(node1, name):
    [pid] = [pid for pid, line in node1.processes().items() if "/pytorch-mpi run" in line]
    node1.as_root(f"kill -{name} {pid}")


def test_a_handler_saves_for_ten_seconds_in_a_shells_pipeline(cluster, node1):
    log = Log(
        node1,
        "run",
        "--hostfile=hosts",
        "--max-restarts=1",
        "sh",
        "-c",
        'python -c "$0" | cat',
        SAVING,
    )
    wait_until(lambda: str(log).count("started") == 3)
    signal_launcher(node1, "TERM")
    since = time.monotonic()
    assert log.finish() == 143
    assert "saved 6\n" in str(log), log
    assert time.monotonic() - since > 10
    assert "Raise --grace." not in str(log)
    assert "restart" not in str(log)
    await_silence(cluster)


@pytest.mark.timed
@pytest.mark.parametrize(("name", "status"), [("TERM", 143), ("INT", 130)])
def test_a_job_without_a_handler_does_not_wait_for_the_grace(cluster, node1, name, status):
    source = """
import torch, torch.distributed as dist
dist.init_process_group("mpi")
print("started", flush=True)
while True:
    dist.all_reduce(torch.zeros(1 << 18), async_op=True)
    dist.barrier()
"""
    log = Log(node1, "run", "--hostfile=hosts", "--max-restarts=1", "python", "-c", source)
    wait_until(lambda: str(log).count("started") == 3)
    signal_launcher(node1, name)
    since = time.monotonic()
    assert log.finish() == status
    await_silence(cluster)
    figures.report("seconds until all has ended", time.monotonic() - since, 10)
    assert "Raise --grace." not in str(log)
    assert "restart" not in str(log)


@pytest.mark.timed
def test_a_terminal_feeds_rank_0_and_its_second_ctrl_c_ends_the_job_at_once(cluster, node1):
    keyboard, terminal = pty.openpty()
    script = f'[ $RANK != 0 ] || {{ read -r line; echo "got $line"; }}; {ENDLESS_HANDLER}'
    words = ["run", "--hostfile=hosts", "--max-restarts=1", "sh", "-c", script]
    # The tests may run under nohup, and a job under that does not read its terminal.
    login = ["env", "--default-signal=HUP", "setsid", "--ctty"]
    job = node1.start(*login, node1.prefix / "bin/pytorch-mpi", *words, stdin=terminal)
    for _ in range(2):
        await_line(job, "started")
    os.write(keyboard, b"typed\n")
    await_line(job, "got typed")
    await_line(job, "started")
    os.write(keyboard, b"\x03")
    for _ in cluster.hosts:
        await_line(job, "handling")
    time.sleep(4)
    assert job.poll() is None
    os.write(keyboard, b"\x03")
    done = assert_ends(cluster, job, time.monotonic(), 4)
    os.close(keyboard), os.close(terminal)
    assert done.returncode == 130
    assert "waiting up to 30 s for the ranks to save" in done.stderr


def test_the_grace_has_an_end(cluster, node1):
    log = Log(node1, "run", "--hostfile=hosts", "--grace=2", "sh", "-c", ENDLESS_HANDLER)
    wait_until(lambda: str(log).count("started") == 3)
    signal_launcher(node1, "TERM")
    since = time.monotonic()
    assert log.finish() == 143
    await_silence(cluster)
    assert 2 < time.monotonic() - since < 30, "30 s is the default"
    assert "Raise --grace." in str(log)


def stop_training(node1, words, under_way, saved):
    """Return how far it has come, and its losses."""
    log = Log(node1, "run", "--hostfile=hosts", *words)
    log.await_line(under_way)
    signal_launcher(node1, "TERM")
    assert log.finish() == 143
    return int(re.search(saved, str(log))[1]), losses(str(log))


def test_the_ddp_example_saves_in_mid_epoch_and_resumes_on_fewer_hosts(cluster, node1):
    saved = r"saved after \d+ batches of epoch (\d+)"
    epoch, _ = stop_training(node1, ["train_ddp.py", "--epochs=100000"], "^epoch 1:", saved)
    # The first host has lost its copy.
    node1.as_root("rm -r /home/trainer/runs")
    again = ["run", "--hostfile", cluster.write("chosen", "node1\nnode3\n"), "train_ddp.py"]
    resumed = succeeded(node1.pytorch_mpi(*again, f"--epochs={epoch + 3}")).stdout
    assert f"2 ranks on cpu, starting after epoch {epoch - 1}\n" in resumed
    assert_trained_like_one_process(node1, epoch + 3, "runs/ddp")


@pytest.mark.full
@pytest.mark.parametrize("options", [["--share=runs"], []], ids=["shared", "collected"])
def test_the_fsdp2_example_saves_and_resumes_on_fewer_hosts(cluster, node1, options):
    words, saved = [*options, "train_fsdp.py"], r"saved after step (\d+)"
    step, before = stop_training(node1, [*words, "--steps=100000"], "^step 3:", saved)
    hosts = cluster.write("chosen", "node1\nnode3\n")
    again = ["run", "--hostfile", hosts, *words, f"--steps={step + 3}"]
    if not options:
        refused = node1.pytorch_mpi(*again)
        assert (refused.returncode, "pytorch-mpi collect runs/fsdp" in refused.stderr) == (1, True)
        succeeded(node1.pytorch_mpi("collect", "--hostfile=hosts", "runs/fsdp"))
        succeeded(node1.pytorch_mpi("sync", "--hostfile", hosts, "runs/fsdp"))
    resumed = succeeded(node1.pytorch_mpi(*again)).stdout
    assert f"2 ranks on cpu, starting after step {step}\n" in resumed
    succeeded(node1.pytorch_mpi("collect", "--hostfile", hosts, "runs/fsdp"))
    expected, *_ = json.loads(python(node1, "one_process_fsdp.py", str(step + 3)))
    assert before + losses(resumed) == pytest.approx(expected, rel=0.02)
    states = "torch.load('runs/whole.pt')['optimizer']['state'].values()"
    counted = python(node1, "-c", f"import torch; print(*{{int(s['step']) for s in {states}}})")
    assert counted == f"{step + 3}\n"
