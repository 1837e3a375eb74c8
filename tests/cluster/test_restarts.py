"""A job outlives lost hosts and killed ranks, and a busy host is not taken for lost."""

import random
import re
import signal
import time

import figures
import pytest
from testbed import succeeded, wait_until
from training import assert_trained_like_one_process, python
from watching import Log, await_silence, find, left_running

RESUMED = r"(\d) ranks on cpu, starting after epoch (\d+)"
# Each rank waits for a file, so that the test decides when the job ends.
WAITING = """echo attempt $TORCHELASTIC_RESTART_COUNT $RANK $(hostname)
until [ -e runs ]; do sleep 0.1; done"""


def kill_daemon(host):
    """On the launcher's host, that is mpirun."""
    programs = {pid: command.split()[0] for pid, command in host.processes().items()}
    found = [pid for pid, name in programs.items() if name.endswith(("prted", "prterun", "mpirun"))]
    host.as_root(f"kill -KILL {max(found)}")


def find_rank(host):
    return min(pid for pid, command in host.processes().items() if command.startswith("sh -c"))


def assert_same_weights(host, first, second):
    models = ", ".join(f"torch.load('{each}/checkpoint.pt')['model']" for each in (first, second))
    python(host, "-c", f"import torch; torch.testing.assert_close({models}, rtol=0, atol=0)")


@pytest.mark.timed
def test_training_goes_on_without_the_host_that_had_rank_0(four_hosts):
    launcher, lost = four_hosts.hosts[:2]
    hosts = four_hosts.write("chosen", "node2\nnode1\nnode3\nnode4\n")
    options = ["--hostfile", hosts, "--max-restarts=2", "--min-hosts=3"]
    log = Log(launcher, "run", *options, "train_ddp.py", "--epochs=12")
    log.await_line("^epoch 3:")
    with four_hosts.cut_off(lost):
        cut_at = time.monotonic()
        named_at, named = log.await_line(r"error: (\S+) stopped answering")
        restarted_at, _ = log.await_line("restart 1/2")
        wait_until(lambda: not [c for c in lost.processes().values() if "sshd" not in c], 3)
        resumed_at, resumed = log.await_line(RESUMED, restarted_at)
        going_at, _ = log.await_line("^epoch", resumed_at)
        assert log.finish() == 0, log
        wait_until(lambda: not left_running(four_hosts), 30)
    figures.report("seconds until the host is named", named_at - cut_at, 15)
    figures.report("seconds until training goes on", going_at - cut_at, 45)
    assert (named[1], resumed[1]) == ("node2", "3")
    last_before = re.findall(r"(?m)^epoch (\d+)", str(log).partition("restart 1/2")[0])[-1]
    assert abs(int(resumed[2]) - int(last_before)) <= 1
    assert "warning: node2: the job runs without it" in str(log)
    assert_trained_like_one_process(launcher, 12, "runs/ddp")


def test_a_restart_waits_for_its_hosts_and_takes_one_that_is_back(cluster, node1):
    options = ["--hostfile=hosts", "--max-restarts=2", "--min-hosts=2", "--lost-after=3"]
    log = Log(node1, "run", *options, "sh", "-c", WAITING)

    def hosts_of(attempt, count):
        for rank in range(count):
            log.await_line(f"^attempt {attempt} {rank} ")
        return sorted(re.findall(rf"(?m)^attempt {attempt} \d (\S+)", str(log)))

    assert hosts_of(0, 3) == ["node1", "node2", "node3"]
    with cluster.cut_off(cluster.hosts[2]):
        with cluster.cut_off(cluster.hosts[1]):
            log.await_line("waiting up to 10 minutes to restart")
            assert not [c for c in left_running(cluster) if "attempt" in c and "hosts" not in c]
        assert hosts_of(1, 2) == ["node1", "node2"]
    kill_daemon(cluster.hosts[1])
    assert hosts_of(2, 3) == ["node1", "node2", "node3"]
    for host in cluster.hosts:
        host.path("runs").touch()
    assert log.finish() == 0, log


def test_a_job_whose_daemon_is_killed_has_failed(cluster, node1):
    """Open MPI 5.0.11's mpirun then exits with status 0."""
    log = Log(node1, "run", "--hostfile=hosts", "sh", "-c", WAITING)
    for rank in range(3):
        log.await_line(f"^attempt 0 {rank}")
    kill_daemon(cluster.hosts[1])
    assert log.finish() != 0
    await_silence(cluster)


def test_a_host_that_answers_but_lacks_the_folder_is_left_out(cluster, node1):
    for host in cluster.hosts[::2]:
        succeeded(host.run("mkdir", "runs"))
    line = f"cd runs; {node1.prefix}/bin/pytorch-mpi run --hostfile ~/hosts --min-hosts 2 hostname"
    done = succeeded(node1.run("sh", "-c", line))
    assert sorted(re.findall(r"(?m)^node\d", done.stdout)) == ["node1", "node3"]
    assert "warning: node2: the job runs without it, since it has no folder" in done.stderr


def test_the_last_failure_gives_the_status(node1):
    script = "echo attempt $TORCHELASTIC_RESTART_COUNT; exit $((5 + TORCHELASTIC_RESTART_COUNT))"
    done = node1.pytorch_mpi("run", "-n", "1", "--max-restarts", "2", "sh", "-c", script)
    assert (done.returncode, done.stdout.split()[1::2]) == (7, ["0", "1", "2"])


def test_a_host_whose_processes_all_stand_still_is_not_lost(cluster, node1):
    """That is the worst that swapping can do. The launcher's host has its turn too."""
    log = Log(node1, "run", "--hostfile=hosts", "--lost-after=3", "sh", "-c", WAITING)
    for rank in range(3):
        log.await_line(f"^attempt 0 {rank}")
    for host in cluster.hosts[1::-1]:
        still = " ".join(map(str, host.processes()))
        with host.changed(f"kill -STOP {still} || true", f"kill -CONT {still} || true"):
            time.sleep(5)
    log.job.send_signal(signal.SIGCONT)  # nsenter has stopped with the launcher.
    assert log.job.poll() is None

    # Nor is it named when the job fails meanwhile.
    still = " ".join(map(str, cluster.hosts[1].processes()))
    with cluster.hosts[1].changed(f"kill -STOP {still} || true", f"kill -CONT {still} || true"):
        cluster.hosts[2].as_root(f"kill -KILL {find_rank(cluster.hosts[2])}")
        assert log.finish() == 137, log
    assert "stopped answering" not in str(log)


@pytest.mark.soak
def test_twenty_faults_end_in_the_weights_of_an_unbroken_run(cluster, node1):
    chance, epochs = random.Random(18), "--epochs=150"
    faults = ["rank", "daemon", "link", "stop"] * 5
    chance.shuffle(faults)
    training = ["train_ddp.py", epochs, "--timeout=15"]
    log = Log(node1, "run", "--hostfile=hosts", "--max-restarts=20", "--lost-after=5", *training)
    since = 0
    for number, fault in enumerate(faults, start=1):
        log.await_line("^epoch", log.await_line(RESUMED, since)[0])
        time.sleep(chance.uniform(0, 0.2))
        host = chance.choice(cluster.hosts[fault == "link" :])
        print(number, fault, host.name)
        if fault == "link":
            with cluster.cut_off(host):
                log.await_line(f"error: {host.name} stopped answering", since)
        elif fault == "daemon":
            kill_daemon(host)
        else:
            rank = find(host, " ".join(["--", *training]))
            host.as_root(f"kill -{'KILL' if fault == 'rank' else 'STOP'} {rank}")
        since, _ = log.await_line(f"restart {number}/20")
    assert log.finish() == 0, log
    wait_until(lambda: not left_running(cluster), 30)
    starts = [int(epoch) for _, epoch in re.findall(RESUMED, str(log))]
    assert len(starts) == 21
    assert starts == sorted(set(starts))
    unbroken = ["train_ddp.py", epochs, "--output=runs/unbroken"]
    succeeded(node1.pytorch_mpi("run", "--hostfile=hosts", *unbroken))
    assert_same_weights(node1, "runs/ddp", "runs/unbroken")


@pytest.mark.soak
def test_five_minutes_of_busy_cores_and_full_links_raise_no_alarm(cluster, node1):
    source = """
import time, torch, torch.distributed as dist
dist.init_process_group("mpi")
end, values, calls = time.monotonic() + 300, torch.randn(1 << 16), 0
while True:
    values[0] = time.monotonic() > end
    dist.all_reduce(values, dist.ReduceOp.MAX)
    calls += 1
    if values[0]:
        break
print("calls", calls, flush=True)
"""
    # Sixteen more streams into each port overflow its queue, so that probes are dropped too.
    flood = """
import socket, sys, threading, time
server = socket.create_server(("", 7000), backlog=99)
def drain(line):
    while line.recv(1 << 16): pass
def pour(host):
    time.sleep(2)
    line = socket.create_connection((host, 7000))
    while True: line.sendall(bytes(1 << 16))
for host in sys.argv[1:] * 8: threading.Thread(target=pour, args=[host]).start()
while True: threading.Thread(target=drain, args=[server.accept()[0]]).start()
"""
    for host in cluster.hosts:
        others = [each.name for each in cluster.hosts if each is not host]
        host.start(host.prefix / "bin/python", "-c", flood, *others)
        for _ in range(2):
            host.start("sh", "-c", "while :; do :; done")
    with cluster.limited_to("100mbit"):
        done = succeeded(node1.pytorch_mpi("run", "--hostfile=hosts", "python", "-c", source))
        queues = cluster.on_switch("tc -s qdisc show dev lan2")
    sent, dropped = map(int, re.search(r"Sent (\d+) bytes.*dropped (\d+)", queues).groups())
    print(done.stdout, f"{sent=} {dropped=}")
    assert sent > 0.9 * 300 * 100e6 / 8
    assert dropped > 1000
    assert "stopped answering" not in done.stderr
