"""Ranks that are interrupted or suspended, and their children. Each test is a job of its own."""

import os
import signal
import sys
import time

import figures
import jobs
import pytest
from paths import PATHS

pytestmark = pytest.mark.extended
each_path = pytest.mark.parametrize("path", PATHS)


@pytest.mark.timed
@each_path
def test_ctrl_c_ends_a_blocking_call_at_once(tmp_path, path):
    source = """
        import signal, threading
        dist.init_process_group("mpi")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        groups = [dist.new_group(timeout=timedelta(seconds=20)) for _ in range(4)]
        calls = [
            lambda group: dist.recv(torch.ones(1), 1, group),
            lambda group: dist.send(torch.ones(10**6), 1, group),
            lambda group: dist.all_reduce(torch.ones(1), group=group),
            lambda group: dist.barrier(group, async_op=True).wait(),
        ]
        for call, group in zip(calls, groups) if dist.get_rank() == 0 else []:
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
            started = time.monotonic()
            try:
                call(group)
            except KeyboardInterrupt:
                say(time.monotonic() - started)
        dist.barrier()
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2, **PATHS[path]).succeeded()
    # After the signal, and before the time-out.
    assert [0.4 < float(seconds) < 20 for seconds in outcome.lines] == 4 * [True]
    figures.report("seconds until the call has raised", max(map(float, outcome.lines)) - 0.5, 2.5)


@each_path
def test_a_job_that_was_suspended_for_longer_than_its_timeout_goes_on(tmp_path, path):
    source = """
        import signal
        dist.init_process_group("mpi")
        dist.barrier()
        group, tensors = dist.new_group(timeout=timedelta(seconds=3)), torch.ones(2, 1)
        say(os.getpid())
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.5)
            dist.all_reduce(tensors[0], group=group)
            dist.send(tensors[0], 0, group)
        else:
            work = dist.all_reduce(tensors[0], group=group, async_op=True)
            dist.recv(tensors[1], 1, group)
            work.wait()
            say(tensors.sum().item())
    """
    command = [*jobs.mpirun(2), sys.executable, jobs.write_script(tmp_path, source)]
    process = jobs.start(command, **PATHS[path])
    ranks = [int(process.stdout.readline()) for _ in range(2)]
    for number, seconds in ((signal.SIGSTOP, 0.3), (signal.SIGCONT, 4)):
        time.sleep(seconds)
        for rank in ranks:
            os.kill(rank, number)
    assert jobs.finish(process).succeeded().lines == ["4.0"]


@each_path
def test_a_small_asynchronous_all_reduce_has_left_when_the_call_returns(tmp_path, path):
    source = """
        import pathlib, signal
        dist.init_process_group("mpi")
        group, stopper = dist.new_group(timeout=timedelta(seconds=20)), torch.tensor(os.getpid())
        dist.broadcast(stopper, 0, group)
        status, sums = pathlib.Path(f"/proc/{int(stopper)}/status"), []
        for step in range(20):
            dist.barrier(group)
            tensor = torch.tensor(step + dist.get_rank())
            if dist.get_rank() == 0:
                time.sleep(0.05)  # The worker may have run the barrier, and not yet be idle.
                work = dist.all_reduce(tensor, group=group, async_op=True)
                os.kill(os.getpid(), signal.SIGSTOP)
                work.wait()
            else:
                while "(stopped)" not in status.read_text():
                    time.sleep(0.001)
                try:
                    dist.all_reduce(tensor, group=group)
                finally:
                    os.kill(int(stopper), signal.SIGCONT)
            sums.append(int(tensor))
        say(*sums)
    """
    outcome = jobs.run_script(tmp_path, source, ranks=2, **PATHS[path]).succeeded()
    assert outcome.lines == 2 * [" ".join(map(str, range(1, 40, 2)))]


def test_children_that_try_to_communicate_fail_at_once(tmp_path):
    source = """
        import signal, subprocess
        dist.init_process_group("mpi")
        if dist.get_rank() == 0:
            work = dist.barrier(async_op=True)
            for wait in (work.wait, work.get_future, dist.irecv(torch.ones(1), 1).wait):
                if child := os.fork():
                    os.waitpid(child, 0)
                    continue
                signal.alarm(10)
                try:
                    wait()
                except RuntimeError as error:
                    say(str(error).split(".")[0])
                os._exit(0)
            program = "import torch.distributed as dist; dist.init_process_group('mpi')"
            done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
            say(done.returncode, done.stderr.decode().splitlines()[-1])
            dist.send(torch.ones(1), 1)
            work.wait()
        else:
            dist.recv(torch.ones(1), 0)
            dist.barrier()
            dist.send(torch.ones(1), 0)
    """
    subprocess, *forked = jobs.run_script(tmp_path, source, ranks=2).succeeded().lines
    assert forked == 3 * ["A forked process cannot use its parent's MPI"]
    assert subprocess.startswith("1 ")
    assert "started by a rank of an MPI job, and cannot take that rank's place" in subprocess
