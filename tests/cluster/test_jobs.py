"""Jobs that are left running, their logs, and their output and input."""

import json
import os
import pty
import re
import select
import subprocess
import time
from pathlib import Path

import pytest
from test_report import HOT_BOARD
from testbed import HOME, finish, succeeded, wait_until
from watching import Log, await_line, await_silence, start

SAVING = """
import pathlib, signal, sys, time, torch.distributed as dist
def save(*_):
    time.sleep(1)
    pathlib.Path("runs").write_text("saved")
    sys.exit()
signal.signal(signal.SIGTERM, save)
dist.init_process_group("mpi")
ballast = b"x" * (dist.get_rank() * 200_000_000)
time.sleep(2 * (dist.get_rank() == 2))
dist.barrier()
while True:
    print("tick", dist.get_rank())
    time.sleep(0.2)
"""


@pytest.fixture(autouse=True)
def numbers_begin_at_one(node1):
    node1.as_root(f"rm -rf {HOME}/.local/state/pytorch-mpi/jobs")


def job_of(host, name):
    return json.loads(succeeded(host.pytorch_mpi("jobs", "--json", name)).stdout)


def logs_of(host, *words):
    return succeeded(host.pytorch_mpi("logs", *words)).stdout


def test_a_detached_job_outlives_its_login_and_is_watched_and_stopped_from_another(cluster, node1):
    for host in cluster.hosts:
        host.path("saving.py").write_text(SAVING)

    def log_in(line, *options):
        command = f"{node1.prefix}/bin/pytorch-mpi {line}"
        return cluster.hosts[2].start("ssh", *options, "node1", command)

    with cluster.hosts[1].changed(HOT_BOARD, "umount /sys/class/thermal"):
        # With a terminal, whose end hangs up on all that is left in its session.
        done = succeeded(finish(log_in("run --hostfile hosts --detach --name a saving.py", "-tt")))
        assert "job 1 (a) has started" in done.stdout
        following = log_in("logs a --follow --rank 1")
        await_line(following, "tick 1")
        wait_until(lambda: (job_of(node1, "a")["ranks"][0]["seconds_in_calls"] or 0) > 1.5, 60)
        wait_until(lambda: job_of(node1, "a")["ranks"][2]["memory_bytes"] > 400e6, 60)
        job = job_of(node1, "1")
    assert (job["state"], job["hosts"], job["restarts"]) == (
        "running",
        ["node1", "node2", "node3"],
        0,
    )
    first, second, third = job["ranks"]
    assert third["memory_bytes"] - first["memory_bytes"] == pytest.approx(400e6, rel=0.1)
    assert (second["celsius"], third["seconds_in_calls"] < first["seconds_in_calls"]) == (
        97.5,
        True,
    )
    table = succeeded(node1.pytorch_mpi("jobs", "a")).stdout
    assert re.search(r"(?m)^1 +a +running +\S+ \S+ +0:0\d:\d\d +0 +node1,node2,node3$", table)
    assert re.search(r"(?m)^ +1 +node2 +\d+ MB +\d+ MB +98 C +\d+\.\d s$", table)
    again = node1.pytorch_mpi("run", "--detach", "--name=a", "true")
    assert (again.returncode, "job 1 (a) is still running" in again.stderr) == (2, True)

    assert succeeded(finish(log_in("stop a"))).stderr.endswith("job 1 (a) has ended: stopped\n")
    assert [host.path("runs").read_text() for host in cluster.hosts] == ["saved"] * 3
    assert set(succeeded(finish(following)).stdout.splitlines()) <= {"tick 1"}
    assert set(logs_of(node1, "a").splitlines()) >= {f"[{rank}] tick {rank}" for rank in range(3)}
    assert (job_of(node1, "a")["state"], job_of(node1, "a")["status"]) == ("stopped", 143)
    await_silence(cluster)


def test_a_job_whose_launcher_has_died_is_not_running_and_others_cannot_read_its_log(
    cluster, node1
):
    line = f"umask 0; {node1.prefix}/bin/pytorch-mpi run --detach sh -c 'echo private; sleep 600'"
    assert succeeded(node1.run("sh", "-c", line)).stdout == "1\n"
    wait_until(lambda: logs_of(node1, "1") == "[0] private\n", 30)
    # As after a reboot, when another process has the launcher's id.
    node1.as_root(f"kill -KILL {' '.join(map(str, node1.processes()))} || true")
    await_silence(cluster)
    stranger = node1.start("sleep", "600")
    [pid] = wait_until(node1.processes)
    record = node1.path(".local/state/pytorch-mpi/jobs/1/job.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"pid": pid}))
    assert job_of(node1, "sh")["state"] == "lost"
    assert "has already ended: lost" in succeeded(node1.pytorch_mpi("stop", "1")).stderr
    assert stranger.poll() is None
    assert logs_of(node1, "1", "--follow") == "[0] private\n"

    search = f"grep -rl private {HOME}/.local || true"
    as_nobody = f"setpriv --reuid=65534 --regid=65534 --clear-groups sh -c '{search}'"
    assert (len(node1.as_root(search).split()), node1.as_root(as_nobody)) == (1, "")


def test_a_job_that_cannot_start_is_not_left_running(cluster, node1):
    hosts = cluster.write("chosen", "node1\nnode9\n")
    done = node1.pytorch_mpi("run", "--detach", f"--hostfile={hosts}", "true")
    assert (done.returncode, done.stdout) == (1, "")
    assert "node9: its name cannot be resolved" in done.stderr
    assert (job_of(node1, "1")["state"], logs_of(node1, "1")) == ("failed", done.stderr)


def test_restarts_are_counted_and_a_job_can_be_stopped_while_it_waits_for_one(cluster, node1):
    failing = "echo attempt $TORCHELASTIC_RESTART_COUNT; "
    failing += "[ $TORCHELASTIC_RESTART_COUNT = 0 ] || rmdir $PWD; exit 3"
    node2 = cluster.hosts[1]
    for host in (node1, node2):
        succeeded(host.run("mkdir", "runs"))
    run = f"run --hostfile ~/{cluster.write('chosen', 'node2')} --max-restarts 5 --detach"
    succeeded(
        node1.run("sh", "-c", f"cd runs; {node1.prefix}/bin/pytorch-mpi {run} sh -c '{failing}'")
    )
    wait_until(lambda: "waiting up to 10 minutes" in logs_of(node1, "1"), 90)
    assert (job_of(node1, "1")["state"], job_of(node1, "1")["restarts"]) == ("restarting", 1)
    assert logs_of(node1, "1", "--rank=0") == "attempt 0\nattempt 1\n"
    assert "has ended: stopped" in succeeded(node1.pytorch_mpi("stop", "1")).stderr
    await_silence(cluster)


def test_much_output_arrives_whole_and_tagged_and_its_end_is_kept(node1):
    noisy = """
import os, sys
for number in range(25_000):
    print(os.environ["RANK"], number, "x" * (800 if os.environ["RANK"] == "1" else 8))
sys.stderr.buffer.write(b"\\xff no newline " + os.environ["API_KEY"].encode())
"""
    words = ["run", "--hostfile=hosts", "--tag-output", "-x", "API_KEY", "python", "-c", noisy]
    done = succeeded(node1.pytorch_mpi(*words, env={"API_KEY": "a-long-secret"}))
    for rank, length in enumerate((8, 800, 8)):
        lines = [f"{rank} {number} {'x' * length}" for number in range(25_000)]
        assert re.findall(rf"(?m)^\[{rank}\] (.*)", done.stdout) == lines
        assert f"[{rank}] \udcff no newline a-long-secret" in done.stderr.splitlines()
        *kept, last = (
            logs_of(node1, "1", f"--rank={rank}")
            .replace("\udcff no newline $API_KEY", "")
            .split("\n")
        )
        if rank == 1:
            assert kept.pop(0) == "pytorch-mpi: [older output is no longer kept]"
            lines = lines[-len(kept) :]
            assert 8e6 < len(kept) * length < 16 << 20
        assert (kept, last) == (lines, "")
    assert len(done.stdout.splitlines()) == 75_000


def test_a_reader_that_stands_still_holds_up_neither_memory_nor_a_stop(cluster, node1):
    job = start(node1, "run", "--hostfile=hosts", "yes")
    await_line(job, "y")
    time.sleep(3)
    pid = job_of(node1, "1")["pid"]
    assert int(node1.as_root(f"ps -o rss= -p {pid}")) < 150_000
    succeeded(node1.pytorch_mpi("stop", "1"))
    assert job.wait(60) == 143
    await_silence(cluster)


def test_a_job_whose_reader_has_gone_gets_to_save_and_ends(cluster, node1):
    job = "trap 'echo saved >runs; exit' TERM; while :; do echo y; sleep 0.1; done"
    line = f'{node1.prefix}/bin/pytorch-mpi run sh -c "$0" | head -1'
    assert succeeded(node1.run("sh", "-c", line, job)).stdout == "y\n"
    assert (node1.path("runs").read_text(), job_of(node1, "1")["state"]) == ("saved\n", "stopped")


def test_stop_tells_of_a_rank_that_has_failed_to_save(node1):
    source = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3 * (os.environ["RANK"] == "1")))
print("ready")
time.sleep(600)
"""
    succeeded(node1.pytorch_mpi("run", "--hostfile=hosts", "--detach", "python", "-c", source))
    wait_until(lambda: logs_of(node1, "1").count("ready") == 3, 60)
    said = succeeded(node1.pytorch_mpi("stop", "1")).stderr
    assert "warning: rank 1 ended with status 3 while the job was stopping" in said
    assert [rank["status"] for rank in job_of(node1, "1")["ranks"]] == [0, 3, 0]


def test_output_that_cannot_be_written_is_a_failure(node1):
    done = node1.run("sh", "-c", f"{node1.prefix}/bin/pytorch-mpi run echo result >/dev/full")
    assert (done.returncode, "output was not written" in done.stderr) == (1, True)
    assert logs_of(node1, "1", "--rank=0") == "result\n"


def test_breakpoint_on_a_remote_rank_gives_a_working_pdb(cluster, node1):
    source = """import socket, torch.distributed as dist
dist.init_process_group("mpi")
answer = 1
if dist.get_rank() == 2:
    breakpoint()
answers = [None] * 3
dist.all_gather_object(answers, answer)
print("answers", answers)
"""
    for host in cluster.hosts:
        host.path("debugged.py").write_text(source)
    terminal, its_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    words = [
        node1.prefix / "bin/pytorch-mpi",
        "run",
        "--hostfile=hosts",
        "--stdin=2",
        "debugged.py",
    ]
    job = node1.start("setsid", "--ctty", "--wait", *words, **streams)
    os.close(its_end)

    def read_until(end):
        said = ""
        while end not in said:
            assert select.select([terminal], [], [], 120)[0], said
            said += os.read(terminal, 4096).decode()
        return said

    # The prompt must show before anything is typed.
    read_until("(Pdb) ")
    os.write(terminal, b"p socket.gethostname()\n")
    assert "'node3'" in read_until("(Pdb) ")
    os.write(terminal, b"answer = 42\ncontinue\n")
    read_until("answers [1, 1, 42]")
    assert job.wait(60) == 0
    os.close(terminal)
    beyond = node1.pytorch_mpi("run", "--hostfile=hosts", "--stdin=3", "true")
    assert (beyond.returncode, "the job's last is 2" in beyond.stderr) == (2, True)


@pytest.fixture
def memory_limit():
    """A control group of 300 MB within this process's own."""
    own = dict(re.findall(r"(?m)^\d+:(memory|):/(.*)", Path("/proc/self/cgroup").read_text()))
    is_first_version = "memory" in own
    above = Path("/sys/fs/cgroup", *(("memory", own["memory"]) if is_first_version else [own[""]]))
    group = above / f"mpiforge-{os.getpid()}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if is_first_version else "memory.max")).write_text("300M")
    except OSError:
        subprocess.run(["rmdir", group], capture_output=True)
        pytest.skip("this machine allows no control group with a limit on memory")
    yield group
    group.rmdir()


def test_a_rank_that_is_killed_for_memory_is_reported_with_its_peak(cluster, node1, memory_limit):
    growing = """
import os, time
print("pid", os.environ["RANK"], os.getpid())
while not os.path.exists("runs"):
    time.sleep(0.1)
blocks = [b"x" * 10_000_000 for _ in range(200)]
"""
    log, node2 = Log(node1, "run", "--hostfile=hosts", "python", "-c", growing), cluster.hosts[1]
    pid = log.await_line(r"^pid 1 (\d+)")[1][1]
    # The number counts within the host, and the host does not see this file.
    with (memory_limit / "cgroup.procs").open("w") as members:
        enter = ["nsenter", f"--target={node2.pid}", "--pid"]
        subprocess.run([*enter, "echo", pid], stdout=members, check=True)
    node2.path("runs").touch()
    assert log.finish() == 137
    said = r"error: rank 1 was killed because node2 ran out of memory; its peak was (\d+) MB"
    assert 280 < int(re.search(said, str(log))[1]) < 360
    assert [rank["killed_for_memory"] for rank in job_of(node1, "1")["ranks"]] == [0, 1, 0]
    await_silence(cluster)

    # Only now, since the kernel counts such kills for all hosts together.
    killed = node1.pytorch_mpi("run", "sh", "-c", "kill -KILL $$")
    assert (killed.returncode, "memory" in killed.stderr) == (137, False)
