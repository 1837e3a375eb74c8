"""`run --share`, on hosts that have disks of their own."""

import json
import re
import signal
import time

import figures
import pytest
from testbed import HOME, succeeded, wait_until
from training import python
from watching import Log, await_silence, left_running

SHARING = ("run", "--hostfile=hosts", "--share=runs")
# Each rank rewrites its file at the same size within a second, which no cache may hide.
EXCHANGE = """
import mmap, os, pathlib, shutil, torch.distributed as dist
dist.init_process_group("mpi")
rank, runs = dist.get_rank(), pathlib.Path("runs")
for turn in range(10):
    assert not (runs / str(turn)).exists()
    dist.barrier()
    (runs / str(turn)).mkdir(exist_ok=True)
    (runs / f"{rank}.txt").write_text(f"{rank} {turn}")
    (runs / f"{turn}/new{rank}").write_text("new")
    (runs / f"{turn}/new{rank}").replace(runs / f"{turn}/{rank}")
    dist.barrier()
    assert sorted(os.listdir(runs / str(turn))) == ["0", "1", "2"]
    for other in range(3):
        with open(runs / f"{other}.txt", "rb") as file:
            assert mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:] == b"%d %d" % (other, turn)
    dist.barrier()
    if rank == 1:
        shutil.rmtree(runs / str(turn))
"""
# It notes on its own disk each file that it has written without an error. Like torch.save, it does
# not look at what close() returns.
WRITER = """
import contextlib, itertools, os, sys
if os.environ["RANK"] == "0":
    sys.exit()
for number in itertools.count():
    try:
        file = os.open(f"runs/{number}", os.O_WRONLY | os.O_CREAT)
        for _ in range(3):
            assert os.write(file, bytes([number % 256]) * 100_000) == 100_000
    except OSError as error:
        sys.exit(f"raised {error}")
    with contextlib.suppress(OSError):
        os.close(file)
    with open("done", "a") as done:
        print(number, file=done)
    print("wrote", number, flush=True)
"""


@pytest.fixture(autouse=True)
def no_mount_is_left(cluster):
    yield
    assert [host.mounts() for host in cluster.hosts] == [[], [], []]


def start_writer(cluster):
    node1, node2 = cluster.hosts[:2]
    node2.path("done").unlink(missing_ok=True)
    options = ["--hostfile", cluster.write("two", "node1\nnode2\n"), "--lost-after=3"]
    return Log(node1, "run", *options, "--share=runs", "python", "-c", WRITER)


def assert_all_that_was_done_is_there(cluster):
    node1, node2 = cluster.hosts[:2]
    wait_until(lambda: not node2.mounts(), 30)
    numbers = list(map(int, node2.path("done").read_text().split()))
    assert len(numbers) > 10
    for number in numbers:
        assert node1.path(f"runs/{number}").read_bytes() == bytes([number % 256]) * 300_000
    assert list(node2.path("runs").iterdir()) == []


def test_what_one_rank_has_closed_the_others_see_at_once(cluster, node1):
    # The hosts have no key for the launcher.
    with cluster.hosts[1].moved(f"{HOME}/.ssh/id_ed25519"):
        succeeded(node1.pytorch_mpi(*SHARING, "python", "-c", EXCHANGE))
    assert {path.name: path.read_text() for path in node1.path("runs").iterdir()} == {
        f"{rank}.txt": f"{rank} 9" for rank in range(3)
    }
    assert [list(host.path("runs").iterdir()) for host in cluster.hosts[1:]] == [[], []]
    await_silence(cluster)


def test_the_program_may_lie_in_it_and_links_lead_no_host_out(cluster, node1):
    folder = "runs/a b,c'$x"
    make = 'mkdir -p "$1/in"; cd "$1"; echo inner >in/a; ln -s ../in/a in/b; ln -s ../secret out'
    succeeded(node1.run("sh", "-ec", f"{make}; echo secret >../secret", "sh", folder))
    node1.path(f"{folder}/job.sh").write_text("echo $(hostname) $(cat in/b out ../secret)")
    run = f"{node1.prefix}/bin/pytorch-mpi run --hostfile ~/hosts --share . sh job.sh"
    done = succeeded(node1.run("sh", "-c", f'cd "$1"; {run}', "sh", folder))
    assert sorted(done.stdout.splitlines()) == [
        "node1 inner secret secret",
        "node2 inner",
        "node3 inner",
    ]


def test_files_that_only_a_host_has_are_not_hidden_until_they_are_collected(cluster, node1):
    write = "mkdir -p runs; hostname >runs/log; echo $RANK >runs/$RANK"
    succeeded(node1.pytorch_mpi("run", "--hostfile=hosts", "sh", "-c", write))
    refused = node1.pytorch_mpi(*SHARING, "echo", "started")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "node2: the shared folder would hide files that only it has: runs/1\n" in refused.stderr
    assert "`pytorch-mpi collect runs`" in refused.stderr

    succeeded(node1.pytorch_mpi("collect", "--hostfile=hosts", "runs"))
    done = succeeded(node1.pytorch_mpi(*SHARING, "sh", "-c", "echo $(cat runs/*)"))
    assert done.stdout == "0 1 2 node1 node2 node3\n" * 3
    # A later job may remove old checkpoints.
    node1.path("runs/1").unlink()
    succeeded(node1.pytorch_mpi(*SHARING, "true"))
    node1.path("runs/log.node2").write_text("other")
    assert "only it has: runs/log\n" in node1.pytorch_mpi(*SHARING, "true").stderr
    # That file is older than the jobs above.
    succeeded(node1.pytorch_mpi("collect", "--hostfile=hosts", "runs"))
    assert node1.path("runs/log").read_text() == "node1\n"


def test_shards_saved_without_sharing_replace_those_saved_with_it(node1):
    save = "mkdir -p runs; echo $0 >runs/$RANK.shard; echo $0 $RANK >runs/log"
    succeeded(node1.pytorch_mpi(*SHARING, "sh", "-c", save, "old"))
    succeeded(node1.pytorch_mpi("run", "--hostfile=hosts", "sh", "-c", save, "new"))
    succeeded(node1.pytorch_mpi("collect", "--hostfile=hosts", "runs"))
    done = node1.pytorch_mpi(*SHARING, "sh", "-c", "echo $(cat runs/*.shard runs/log)")
    assert succeeded(done).stdout == "new new new new 0\n" * 3


@pytest.mark.parametrize(
    ("hidden", "cause"),
    [
        ("/dev/fuse", "it has no FUSE"),
        ("/usr/bin/sshfs", "it has no sshfs"),
        ("/usr/bin/fusermount3", "it cannot mount /home/trainer/runs (fusermount3: mount failed"),
    ],
    ids=["no device", "no sshfs", "no right to mount"],
)
def test_a_host_that_cannot_mount_is_named_with_collect(cluster, node1, hidden, cause):
    # A copy is not set-uid.
    stand_in = f"cp {hidden} /run/x" if "fusermount" in hidden else "install -m0 /dev/null /run/x"
    hide = f"{stand_in}; chmod u-s /run/x; mount --bind /run/x {hidden}"
    with cluster.hosts[2].changed(hide, f"umount {hidden}; rm /run/x"):
        done = node1.pytorch_mpi(*SHARING, "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"error: node3: {cause}" in done.stderr
    assert "`pytorch-mpi collect runs`" in done.stderr
    await_silence(cluster)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=str)
def test_an_end_of_the_launcher_loses_no_write(cluster, node1, number):
    log = start_writer(cluster)
    log.await_line("^wrote 20")
    job = json.loads(succeeded(node1.pytorch_mpi("jobs", "--json")).stdout)[-1]
    node1.as_root(f"kill -{number} {job['pid']}")
    await_silence(cluster)
    assert_all_that_was_done_is_there(cluster)


def test_a_cut_link_loses_no_write(cluster):
    log = start_writer(cluster)
    log.await_line("^wrote 20")
    with cluster.cut_off(cluster.hosts[1]):
        assert log.finish() != 0
        wait_until(lambda: not left_running(cluster), 30)
        assert_all_that_was_done_is_there(cluster)


def test_a_full_disk_raises_and_loses_no_write(cluster, node1):
    with node1.small_disk(f"{HOME}/runs", "20m"):
        log = start_writer(cluster)
        assert log.finish() == 1
        assert "raised [Errno 5]" in str(log)
        assert str(log).count(f"error: the disk of the shared folder {HOME}/runs is full") == 1
        assert_all_that_was_done_is_there(cluster)


def test_a_mount_that_dies_is_made_anew_for_the_restart(cluster, node1):
    job = "echo $TORCHELASTIC_RESTART_COUNT >>runs/$RANK; echo ready $RANK; "
    job += "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || exec sleep 600"
    log = Log(node1, *SHARING, "--max-restarts=1", "sh", "-c", job)
    for rank in range(3):
        log.await_line(f"^ready {rank}")
    node2 = cluster.hosts[1]
    [sshfs] = [pid for pid, command in node2.processes().items() if command.startswith("sshfs")]
    node2.as_root(f"kill -KILL {sshfs}")
    assert log.finish() == 0, log
    assert [node1.path(f"runs/{rank}").read_text() for rank in range(3)] == ["0\n1\n"] * 3


def test_a_mount_that_nothing_was_left_to_remove_goes_at_the_next_start(cluster, node1):
    log, node2 = Log(node1, *SHARING, "sh", "-c", "echo ready; sleep 600"), cluster.hosts[1]
    log.await_line("^ready")
    processes = " ".join(map(str, node2.processes()))
    node2.as_root(f"kill -STOP {processes} || true; kill -KILL {processes} || true")
    assert log.finish() != 0
    assert node2.mounts() == [f"{HOME}/runs"]
    succeeded(node1.pytorch_mpi(*SHARING, "sh", "-c", "touch runs/$RANK"))
    assert len(list(node1.path("runs").iterdir())) == 3


def test_a_running_jobs_folder_is_left_alone_by_sync_and_by_another_job(cluster, node1):
    def in_work(line):
        return node1.run("sh", "-c", f"cd runs; {node1.prefix}/bin/pytorch-mpi {line}")

    succeeded(node1.run("sh", "-c", "mkdir -p runs/out; echo a >runs/out/a; echo b >runs/b"))
    job = "run --hostfile ~/hosts --share out"
    succeeded(in_work(f"{job} --sync --detach --name first sleep 600"))
    refused = in_work(f"{job} true")
    assert f"error: node2: another job has mounted {HOME}/runs/out there" in refused.stderr
    succeeded(in_work("sync --hostfile ~/hosts"))
    for command in ("sync", "collect"):
        named = in_work(f"{command} --hostfile ~/hosts out/a")
        assert (named.returncode, "a running job shares" in named.stderr) == (1, True)
    succeeded(in_work("stop first"))
    node2 = cluster.hosts[1]
    assert [path.name for path in node2.path("runs").rglob("*") if path.is_file()] == ["b"]
    assert b"out/a" not in node2.path(".cache/pytorch-mpi/sync/node2.manifest").read_bytes()


def test_a_folder_that_the_hosts_see_anyway_is_not_mounted(cluster, node1):
    folder = cluster.scratch / "nfs"
    folder.mkdir(mode=0o777)
    folder.chmod(0o777)
    count = "grep -c sshfs /proc/mounts || true"
    done = node1.pytorch_mpi("run", "--hostfile=hosts", f"--share={folder}", "sh", "-c", count)
    assert succeeded(done).stdout == "0\n" * 3


# Its checkpoint is far larger than all else in the process.
SHARDS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
def memory(field):
    return 1024 * int(open("/proc/self/status").read().partition(field)[2].split()[0])
dist.init_process_group("mpi")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1200, bias=False) for _ in range(48)))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
before, rows = memory("VmRSS:"), torch.arange(1200.).chunk(mesh.size())[dist.get_rank()]
model.to_empty(device="cpu")
state = model.state_dict()
if sys.argv[1] == "save":
    for layer, weight in enumerate(state.values()):
        weight.to_local().copy_(rows[:, None] + 10000 * layer + float(sys.argv[2]))
    dcp.save(state, checkpoint_id="runs/model")
else:
    dcp.load(state, checkpoint_id="runs/model")
    for layer, weight in enumerate(state.values()):
        assert (weight.to_local() == rows[:, None] + 10000 * layer + float(sys.argv[2])).all()
print((memory("VmHWM:") - before) / (48 * 1200 * 1024 * 4))
"""


@pytest.mark.full
@pytest.mark.parametrize("options", [["--share=runs"], []], ids=["shared", "collected"])
def test_shards_of_three_hosts_are_loaded_on_two_and_no_rank_holds_all(cluster, node1, options):
    two = cluster.write("two", "node3\nnode2\n")
    # The second checkpoint takes the first one's names.
    for offset in ("0.25", "0.5"):
        for hosts, step in (("hosts", "save"), (two, "load")):
            if step == "load" and not options:
                succeeded(node1.pytorch_mpi("collect", "--hostfile=hosts", "runs/model"))
                succeeded(node1.pytorch_mpi("sync", f"--hostfile={two}", "runs/model"))
            words = ["run", f"--hostfile={hosts}", *options, "python", "-c", SHARDS, step, offset]
            shares = list(map(float, succeeded(node1.pytorch_mpi(*words)).stdout.split()))
            print(step, shares)
            assert len(shares) == (3 if step == "save" else 2)
            assert 0.3 < min(shares) <= max(shares) < 0.9


@pytest.mark.alone
@pytest.mark.timed
def test_a_gigabyte_is_written_at_the_links_rate(cluster, node1):
    write = """
import os, time
block, started = os.urandom(1_000_000), time.monotonic()
with open("runs/large", "wb") as file:
    for _ in range(1000):
        file.write(block)
print(time.monotonic() - started)
"""
    options = ["--hostfile", cluster.write("chosen", "node2\n"), "--share=runs"]
    started = time.monotonic()
    with cluster.limited_to("1gbit"):
        seconds = float(succeeded(node1.pytorch_mpi("run", *options, "python", "-c", write)).stdout)
        sent = re.search(r"Sent (\d+) bytes", cluster.on_switch("tc -s qdisc show dev lan1"))
    # The link alone takes 8 s.
    figures.report("seconds to write 1 GB over a gigabit", seconds, 8 / 0.8)
    assert 8 < seconds < time.monotonic() - started
    assert 1e9 < int(sent[1]) < 1.1e9
    same = (
        "f = open('runs/large', 'rb'); print(len({f.read(10**6) for _ in range(1000)}), f.read())"
    )
    assert python(node1, "-c", same) == "1 b''\n"
