"""How a job ends. Each test is a job of its own."""

import signal
import sys
import time
from pathlib import Path

import figures
import jobs
import pytest

pytestmark = pytest.mark.extended

START = """
    dist.init_process_group("mpi")
    rank = dist.get_rank()
    say("pid", os.getpid())
    dist.barrier()
"""


def facts(outcome, name):
    return [line.split()[1] for line in outcome.lines if line.startswith(f"{name} ")]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_ended_at_once(outcome, since, pids):
    assert outcome.status != 0
    figures.report("seconds until the job has ended", outcome.ended_at - since, 5)
    assert len(pids) == 2
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_ended_after(outcome, seconds):
    """A message names the time-out that was asked for, however long the wait really was."""
    [since] = facts(outcome, "time")
    assert seconds <= outcome.ended_at - float(since)
    figures.report("seconds past the time-out", outcome.ended_at - float(since) - seconds, 15)


FAILURES = {
    "exception": ("", "raise ValueError('bad batch')", "ValueError: bad batch"),
    "exit status": ("", "sys.exit(3)", "rank 1: exited with status 3"),
    "os._exit": ("", "os._exit(3)", "rank 1: exited with status 3"),
    "kill": ("", "os.kill(os.getpid(), 9)", "signal 9"),
    "exception with work pending": (
        "",
        "try: dist.irecv(torch.ones(1)); dist.barrier(side, async_op=True); 1 / 0\n"
        "    finally: dist.destroy_process_group()",
        "ZeroDivisionError",
    ),
    "exception with a thread blocked": (
        "import threading",
        "threading.Thread(target=dist.barrier, args=[side]).start(); 1 / 0",
        "rank 1: uncaught ZeroDivisionError",
    ),
    "exception under mpi4py": ("from mpi4py import MPI", "1 / 0", "ZeroDivisionError"),
    "exit status under mpi4py": ("from mpi4py import MPI", "sys.exit(3)", "rank 1 exited"),
    "early finish": ("", "sys.exit(0)", "all_reduce failed on rank 0: rank 1 exited without"),
}


@pytest.mark.timed
@pytest.mark.parametrize("failure", FAILURES)
def test_one_rank_failing_ends_the_job_with_the_cause(tmp_path, failure):
    imports, action, cause = FAILURES[failure]
    body = f"""
side = dist.new_group()
if rank == 1:
    say("time", time.time())
    {action}
dist.all_reduce(torch.ones(1))
"""
    script = jobs.write_script(tmp_path, imports, START, body)
    outcome = jobs.finish(jobs.start([*jobs.mpirun(2), sys.executable, script]))
    assert cause in outcome.stderr
    assert_ended_at_once(outcome, float(*facts(outcome, "time")), facts(outcome, "pid"))
    if failure in ("exit status", "os._exit"):
        assert outcome.status == 3


@pytest.mark.timed
def test_ctrl_c_ends_ranks_that_are_waiting(tmp_path):
    script = jobs.write_script(tmp_path, START, "dist.recv(torch.ones(1))")
    process = jobs.start([*jobs.mpirun(2), sys.executable, script])
    pids = [process.stdout.readline().split()[1] for _ in range(2)]
    process.send_signal(signal.SIGINT)
    since = time.time()
    assert_ended_at_once(jobs.finish(process), since, pids)


@pytest.mark.timed
def test_timeout_ends_the_job(tmp_path):
    source = """
        dist.init_process_group("mpi")
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("mpi", timeout=timedelta(seconds=2))
        if dist.get_rank() == 1:
            time.sleep(1000)
        say("time", time.time())
        try:
            dist.new_group(timeout=timedelta(seconds=2))
        except dist.DistBackendError as error:
            say(error)
        dist.broadcast(torch.ones(1), 1)
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2)
    assert outcome.status != 0
    cause = "failed on rank 0: timed out after 2 s waiting for rank 1."
    assert f"making a group {cause}" in outcome.stdout
    assert f"broadcast {cause}" in outcome.stderr
    assert_ended_after(outcome, 2 + 2)


@pytest.mark.timed
def test_timeout_covers_a_rank_that_never_starts(tmp_path):
    source = """
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            time.sleep(1000)
        say("time", time.time())
        dist.init_process_group("mpi", timeout=timedelta(seconds=1))
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2)
    assert outcome.status != 0
    assert "after 1 s waiting for every rank to call init_process_group" in outcome.stderr
    assert_ended_after(outcome, 1)


def test_a_rank_that_finishes_first_completes_its_part(tmp_path):
    source = """
        import threading
        dist.init_process_group("mpi")
        total, big = torch.ones(10**6), torch.arange(10**6)
        if dist.get_rank() == 0:
            dist.all_reduce(total, async_op=True).get_future().then(lambda future: None)
            dist.isend(big + 1, 1)
            # Posted here: Python aborts if a daemon thread leaves any torch call while it exits.
            threading.Thread(target=dist.irecv(torch.ones(1)).wait, daemon=True).start()
            sys.exit()
        time.sleep(2)
        dist.all_reduce(total)
        time.sleep(1.5)
        dist.recv(big, 0)
        store = dist.distributed_c10d._get_default_store()
        say(total.eq(2).all().item(), big[-1].item(), store.add("still served", 5))
        try:
            dist.recv(big, 0)
        except dist.DistBackendError as error:
            say(error)
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2).succeeded()
    assert outcome.lines == [
        "True 1000000 5",
        "recv from rank 0 with tag 0 failed on rank 1: "
        "the peer exited without making the matching call.",
    ]
    assert outcome.stderr == ""


def test_child_processes_leave_mpi_alone(tmp_path):
    source = """
        def communicate_in_a_fork():
            if pid := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            try:
                dist.barrier()
            except RuntimeError as error:
                sys.exit(7 if "forked process" in str(error) else 1)

        if __name__ == "__main__":
            dist.init_process_group("mpi")
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(
                    range(5), num_workers=1, multiprocessing_context=method
                )
                total = torch.zeros(1)
                for batch in loader:
                    dist.all_reduce(batch, async_op=True).wait()
                    total += batch
                say(method, total.item())
            say("child", communicate_in_a_fork())
            dist.barrier()
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2).succeeded()
    assert outcome.lines == sorted(2 * ["child 7", "fork 20.0", "spawn 20.0"])


def test_ranks_that_may_not_read_each_other_still_exchange(tmp_path):
    source = """
        import ctypes, struct
        dist.init_process_group("mpi")
        # A seccomp filter that fails process_vm_readv with EPERM, as a container's can.
        number = {"x86_64": 310, "aarch64": 270}[os.uname().machine]
        rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        prctl = ctypes.CDLL(None).prctl
        if dist.get_rank() == 1:
            assert prctl(38, 1, 0, 0, 0) == 0
            assert prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
        halves = torch.arange(1 << 20).view(2, -1)
        for _ in range(3):
            output = torch.zeros_like(halves)
            dist.all_to_all_single(output, halves + dist.get_rank())
            say(torch.equal(output, halves[dist.get_rank()] + torch.tensor([[0], [1]])))
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2).succeeded()
    assert outcome.lines == 6 * ["True"]
