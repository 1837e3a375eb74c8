"""Jobs whose processes another launcher has started: torchrun, mp.spawn, or a user by hand."""

import os
import re
import shlex
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import figures
import jobs
import pytest
import torch
from networks import run_behind_switch

pytestmark = pytest.mark.extended

TRAINING = jobs.HERE / "programs" / "nccl_training.py"
TOOLS = ["ddp", "fsdp"] if torch.__version__ >= "2.8" else ["ddp"]  # Before, FSDP2 needs a GPU.
SUM = """
    def total():
        tensor = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(tensor)
        return tensor.item()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def files_of_mpi():
    found = (path for folder in ("/dev/shm", "/tmp") for path in Path(folder).iterdir())
    return {path for path in found if re.match("pytorch-mpi|prte|ompi|pmix|sm_|vader", path.name)}


def processes_of_this_test():
    home = os.environ["HOME"]
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"HOME={home}".encode() in (folder / "environ").read_bytes().split(b"\0"):
                found[int(folder.name)] = (folder / "cmdline").read_text()
    return found


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    """HOME marks the test's processes, since it is among the few variables that mpirun gets."""
    # Another run of these tests may have the same tmp_path, in a /tmp of its own.
    monkeypatch.setenv("HOME", tempfile.mkdtemp(dir=tmp_path))
    before = files_of_mpi()
    yield
    deadline = time.monotonic() + 5
    while processes_of_this_test() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (processes_of_this_test(), files_of_mpi() - before) == ({}, set())


def by_hand(script, ranks, size, **variables):
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [jobs.start([sys.executable, script], RANK=r, **shared, **variables) for r in ranks]


def test_nccl_scripts_run_side_by_side_under_torchrun():
    started = [jobs.start([*jobs.torchrun(2), TRAINING, tool]) for tool in (TOOLS * 2)[:2]]
    for outcome in [jobs.finish(job) for job in started]:
        here = socket.gethostname()
        assert outcome.succeeded().lines == [f"{r} {r} {here} pytorch_mpi._C True" for r in (0, 1)]
        assert outcome.stderr.count('the mpi backend carries "nccl"') == 1


def on_hosts(folder, commands):
    """Each is a host's number and its command. Only those hosts' own variables are set."""
    unset = "unset $(env | grep -o '^[A-Z]*_MCA_[a-z_]*')"
    lines = ((host, shlex.quote(shlex.join(map(str, words)))) for host, words in commands)
    starts = [f'{folder}/remote-shell 10.77.0.{n} {line} & all="$all $!"' for n, line in lines]
    script = "\n".join([unset, *starts, "for each in $all; do wait $each || exit; done"])
    return run_behind_switch(folder, max(host for host, _ in commands), ["sh", "-c", script])


@pytest.mark.parametrize("tool", TOOLS)
def test_torchrun_on_two_hosts(tmp_path, tool):
    words = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.77.0.2"]
    first = [*words, "--node-rank=0", "--nproc-per-node=1", TRAINING, tool]
    second = [*words, "--node-rank=1", "--nproc-per-node=2", TRAINING, tool]
    outcome = on_hosts(tmp_path, [(2, first), (1, second)])
    assert outcome.lines == [f"{r} {r} host{n} pytorch_mpi._C True" for r, n in enumerate("211")]


def test_ranks_keep_their_numbers_however_they_are_spread(tmp_path):
    source = """
        rank = int(sys.argv[1])
        store = dist.TCPStore("10.77.0.1", 29500, 4, rank == 0)
        before = dict(os.environ)
        dist.init_process_group("mpi", store=store, rank=rank, world_size=4)
        from mpi4py import MPI
        for_mpi = MPI.COMM_WORLD.rank, MPI.Get_processor_name()
        added = {"GLOO_SOCKET_IFNAME": "lan", "NCCL_SOCKET_IFNAME": "=lan"}
        say(rank, *for_mpi, total(), before | added == os.environ)
    """
    script = jobs.write_script(tmp_path, SUM, source)
    workers = [(int(host), [sys.executable, script, rank]) for rank, host in enumerate("1231")]
    lines = on_hosts(tmp_path, workers).lines
    assert lines == [f"{r} {r} host{host} 10 True" for r, host in enumerate("1231")]


@pytest.mark.timed
@pytest.mark.parametrize("hosts", [1, 2])
def test_workers_start_under_torchrun(tmp_path, hosts):
    source = """
        store, rank, _ = next(dist.rendezvous("env://"))
        store.set(f"here{rank}", "")
        store.wait(["here0", "here1"])
        started = time.monotonic()
        dist.init_process_group("nccl")
        assert total() == 3
        say(time.monotonic() - started)
    """
    words = [sys.executable, "-m", "torch.distributed.run", "--master-addr=10.77.0.1"]
    # Without a port, torchrun on one host looks its own name up, which these hosts cannot.
    words += ["--master-port=29500", f"--nnodes={hosts}", f"--nproc-per-node={2 // hosts}"]
    script = jobs.write_script(tmp_path, SUM, source)
    commands = [(n + 1, [*words, f"--node-rank={n}", script]) for n in range(hosts)]
    seconds = [float(line) for line in on_hosts(tmp_path, commands).lines]
    assert len(seconds) == 2
    figures.report("seconds to start", max(seconds), 2)


@pytest.mark.parametrize(("method", "launcher"), [("spawn", []), ("fork", jobs.mpirun(1))])
def test_workers_of_multiprocessing(tmp_path, method, launcher):
    source = f"""
        def work(rank):
            for attempt in range(2):
                url = "file://{tmp_path}/store" + str(attempt)
                dist.init_process_group("mpi", url, rank=1 - rank, world_size=2)
                result = dist.get_rank(), total(), dist.group.WORLD.name()
                dist.destroy_process_group()
            try:
                dist.init_process_group("mpi", url, rank=0, world_size=3)
            except RuntimeError:
                result += ("refused",)
            time.sleep(4 * (1 - rank))  # The exit of the job's rank 0 does not end this one.
            say(rank, *result)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method={method!r})
    """
    command = [*launcher, sys.executable, jobs.write_script(tmp_path, SUM, source)]
    assert jobs.finish(jobs.start(command)).succeeded().lines == [
        "0 1 3 mpi refused",
        "1 0 3 mpi refused",
    ]


def test_the_worker_that_has_failed_gets_the_blame(tmp_path):
    source = """
        def work(rank):
            dist.init_process_group("mpi", f"file://{sys.argv[0]}.store", rank=rank, world_size=2)
            assert rank == 0, "the cause"
            total()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    outcome = jobs.finish(jobs.start([sys.executable, jobs.write_script(tmp_path, SUM, source)]))
    assert outcome.status == 1
    assert re.search(r"(?s)Process 1 terminated.*AssertionError: the cause", outcome.stderr)


def test_torchrun_restarts_a_job_whose_worker_was_killed(tmp_path):
    """This kind of rendezvous keeps its store, with the first attempt's keys."""
    source = """
        attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        time.sleep(attempt * (1 - rank))
        dist.init_process_group("nccl")
        dist.barrier(dist.new_group(backend="gloo"))
        if (attempt, rank) == (0, 1):
            os.kill(os.getpid(), 9)
        say(attempt, total())
    """
    static = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *static, "--max-restarts=1"]
    outcome = jobs.finish(jobs.start([*command, jobs.write_script(tmp_path, SUM, source)]))
    assert outcome.succeeded().lines == ["1 3", "1 3"]


@pytest.mark.timed
@pytest.mark.parametrize("killed", ["rank 0", "rank 1", "both", "mpirun"])
def test_a_kill_ends_the_whole_job(tmp_path, killed):
    """No launcher helps here, and each rank has a child, as with a DataLoader."""
    source = """
        dist.init_process_group("mpi")
        parent = os.getpid()
        if not os.fork():
            time.sleep(0.1)
            os.close(1), os.close(2)
            while os.path.exists(f"/proc/{parent}"):
                time.sleep(0.1)
            os._exit(0)
        say(total())
        time.sleep(20)
    """
    workers = by_hand(jobs.write_script(tmp_path, SUM, source), (0, 1), 2)
    assert [worker.stdout.readline() for worker in workers] == ["3\n"] * 2
    [mpirun] = [pid for pid, line in processes_of_this_test().items() if "--map-by" in line]
    first, second = (worker.pid for worker in workers)
    victims = {"rank 0": [first], "rank 1": [second], "both": [first, second]}.get(killed, [mpirun])
    for victim in victims:
        os.kill(victim, signal.SIGKILL)
    killed_at = time.time()
    for worker in sorted(workers, key=lambda each: each.pid in victims):
        outcome = jobs.finish(worker)
        assert outcome.status != 0
        figures.report("seconds until a worker has ended", outcome.ended_at - killed_at, 5)
        assert worker.pid in victims or "another rank has failed" in outcome.stderr


def test_a_kill_during_start_up_leaves_nothing(tmp_path):
    source = """
        from pytorch_mpi.workers import adoption
        adoption.adopt = lambda *_: (time.sleep(1), os.kill(os.getpid(), 9))
        dist.init_process_group("mpi")
    """
    workers = by_hand(jobs.write_script(tmp_path, source), (0, 1), 2)
    assert [jobs.finish(worker).status for worker in workers] == [-9, -9]


@pytest.mark.timed
@pytest.mark.parametrize("absent", [0, 1])
def test_a_worker_that_never_arrives_is_named_in_time(tmp_path, absent):
    source = f"""
        if os.environ["RANK"] != "{absent}":
            started = time.monotonic()
            try:
                dist.init_process_group("nccl", timeout=timedelta(seconds=2))
            except RuntimeError as error:
                say(time.monotonic() - started, error)
    """
    outcome = jobs.finish(jobs.start([*jobs.torchrun(2), jobs.write_script(tmp_path, source)]))
    [line] = outcome.succeeded().lines
    seconds, error = line.split(maxsplit=1)
    assert error.startswith(f"Starting the mpi backend timed out waiting for rank {absent}.")
    assert float(seconds) > 1.5
    figures.report("seconds until the time-out of 2 s", float(seconds), 2.5)


def test_one_workers_failure_to_start_reaches_the_others(tmp_path):
    source = """
        if os.environ["RANK"] == "0":
            import shutil
            shutil.which = lambda *_, **__: None
        store = dist.FileStore(sys.argv[0] + ".store")
        dist.init_process_group("mpi", store=store, rank=int(os.environ["RANK"]), world_size=2)
    """
    first, second = map(jobs.finish, by_hand(jobs.write_script(tmp_path, source), (0, 1), 2))
    assert "Install pytorch-mpi with conda" in first.stderr
    assert re.search("Rank 0, on .*, has failed: there is no mpirun", second.stderr)


@pytest.mark.parametrize("offer", [{}, {"PMI_RANK": 0, "PMI_SIZE": 2}], ids=["none", "pmi2"])
def test_the_tasks_of_plain_srun_never_train_alone(tmp_path, offer):
    """tests/cluster has a real Slurm."""
    source = """
        try:
            dist.init_process_group("mpi", store=dist.HashStore(), rank=0, world_size=1)
        except RuntimeError:
            dist.init_process_group("mpi")
            say(os.environ["RANK"], total())
    """
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.1", **offer}
    command, port = [sys.executable, jobs.write_script(tmp_path, SUM, source)], free_port()
    tasks = [jobs.start(command, SLURM_PROCID=rank, MASTER_PORT=port, **step) for rank in (0, 1)]
    assert [jobs.finish(task).succeeded().stdout for task in tasks] == ["0 3\n", "1 3\n"]


def test_a_gloo_job_starts_mpi_when_a_group_first_needs_it(tmp_path):
    source = """
        dist.init_process_group("gloo")
        try:
            dist.new_group([dist.get_rank()], backend="nccl", use_local_synchronization=True)
        except RuntimeError as error:
            assert "First make one without that" in str(error)
            say(dist.group.WORLD.name(), "pytorch_mpi._C" in sys.modules)
        group, tensor = dist.new_group([1], backend="nccl"), torch.ones(1)
        if dist.get_rank() == 1:
            dist.all_reduce(tensor, group=group)
            say(dist.get_backend(group), group.name())
    """
    outcome = jobs.finish(jobs.start([*jobs.torchrun(2), jobs.write_script(tmp_path, source)]))
    assert outcome.succeeded().lines == ["gloo False", "gloo False", "nccl mpi"]
