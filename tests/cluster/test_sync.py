"""`sync` and `run --sync`, between hosts that each have a disk of their own."""

import os
import re
import shutil
import signal
import time
from contextlib import ExitStack

import figures
import pytest
from testbed import HOME, finish, succeeded, wait_until
from training import assert_trained_like_one_process

# A folder's name is no pattern, and no line for a shell.
WORK = "runs/my [w]ork's $HOME"
AWKWARD = [
    "a b.txt",
    "it's.txt",
    '"quoted"',
    "-rf",
    "--delete",
    "#1",
    ";x",
    "$(id)",
    "ü\n*",
    "d e/-f",
]


@pytest.fixture
def work(cluster, node1):
    for host in cluster.hosts:
        shutil.rmtree(host.path(".cache/pytorch-mpi/sync"), ignore_errors=True)
    succeeded(node1.run("mkdir", "-p", f"{WORK}/d e"))
    return node1.path(WORK)


def in_work(node1, *arguments):
    command = [node1.prefix / "bin/pytorch-mpi", *arguments]
    return node1.run("sh", "-c", 'cd "$0" && exec "$@"', WORK, *command)


def sync(node1, *options):
    return in_work(node1, "sync", f"--hostfile={HOME}/hosts", *options)


def contents(host):
    root = host.path(WORK)
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


def without_rsync(host):
    return host.changed("mount --bind /dev/null /usr/bin/rsync", "umount /usr/bin/rsync")


def test_awkward_names_arrive_whole_and_ignored_files_stay(cluster, node1, work):
    expected = {name: f"in {name}" for name in [*AWKWARD, "kept.log"]}
    expected[".gitignore"] = "*.log\n!kept.log\n"
    for name, text in (expected | {"d e/other.log": "ignored"}).items():
        (work / name).write_text(text)
    done = succeeded(sync(node1))
    assert done.stderr.count(f"got {len(expected)} files") == 2
    assert [contents(host) for host in cluster.hosts[1:]] == [expected] * 2

    again = succeeded(sync(node1))
    assert again.stderr.count("is up to date") == 2

    (work / "-rf").chmod(0o755)
    succeeded(sync(node1))
    assert cluster.hosts[1].path(f"{WORK}/-rf").stat().st_mode & 0o777 == 0o755


def test_each_rank_keeps_its_checkpoint_and_sees_the_launchers_files(cluster, node1, work):
    job = "mkdir -p ckpt; echo $(cat ckpt/state.pt config.yaml; ls data); echo $RANK >ckpt/state.pt"
    (work / "config.yaml").write_text("new\n")
    (work / "data/cat").mkdir(parents=True)
    (work / "data/cat/1.jpg").touch()
    run = ["run", "--sync", f"--hostfile={HOME}/hosts", "sh", "-c", job]
    assert succeeded(in_work(node1, *run)).stdout.count("new cat\n") == 3
    (work / "data/cat").rename(work / "data/kitten")
    (work / "config.yaml").write_text("old\n")
    os.utime(work / "config.yaml", (1000, 1000))
    lines = re.findall(r"(?m)^\d.*", succeeded(in_work(node1, *run)).stdout)
    assert sorted(lines) == [f"{rank} old kitten" for rank in range(3)]


def start_sync(node1):
    command = [node1.prefix / "bin/pytorch-mpi", "sync", f"--hostfile={HOME}/hosts"]
    return node1.start("sh", "-c", 'cd "$0" && exec "$@"', WORK, *command)


def is_receiving(host):
    return list(host.path(WORK).glob(".pytorch-mpi-stage-*/new/large"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_sync_stops_copying_and_the_next_completes_it(cluster, node1, work, number):
    (work / "large").write_text("x" * 4_000_000)
    # The copies would take ten minutes.
    with cluster.limited_to("100kbit"):
        process = start_sync(node1)
        wait_until(lambda: is_receiving(cluster.hosts[1]))
        (pid,) = (pid for pid, line in node1.processes().items() if "pytorch-mpi sync" in line)
        node1.as_root(f"kill -{int(number)} {pid}")
        assert "Traceback" not in finish(process).stderr
        wait_until(lambda: not node1.processes(), 60)
    wait_until(lambda: not cluster.processes(), 100)
    assert contents(cluster.hosts[1]) == {}
    succeeded(sync(node1))
    assert [contents(host) for host in cluster.hosts[1:]] == [contents(node1)] * 2


def test_a_second_sync_waits_for_the_first(cluster, node1, work):
    node2 = cluster.hosts[1]
    (work / "large").write_text("x" * 80_000_000)
    # On a slower link, the first's queued bytes can delay the second's login past its limit.
    with cluster.limited_to("8mbit"):
        first = start_sync(node1)
        wait_until(lambda: is_receiving(node2))
        (work / "small").write_text("small")
        second = start_sync(node1)

        def is_waiting():
            assert second.poll() is None, second.stderr.read()
            return any(line.startswith("flock") for line in node2.processes().values())

        wait_until(is_waiting)
    said = [succeeded(finish(process)).stderr for process in (first, second)]
    sizes = [re.findall(r"node2: .* got (.*)", text) for text in said]
    assert sizes == [["1 file, 80.0 MB"], ["1 file, 0.0 MB"]]
    assert contents(node2) == contents(node1)


def test_a_full_disk_is_named_and_keeps_its_files(cluster, node1, work):
    node2 = cluster.hosts[1]
    small = f"mkdir {HOME}/runs; mount -t tmpfs -o size=1m,uid={cluster.user} tmpfs {HOME}/runs"
    with node2.changed(small, f"umount --lazy {HOME}/runs"):
        (work / "large").write_text("first")
        succeeded(sync(node1))
        (work / "large").write_text(os.urandom(20_000_000).hex())
        done = sync(node1)
        assert done.returncode == 1
        assert re.findall(r"(?m)^error: (.*) \(", done.stderr)[0].startswith(
            "node2: its disk is full"
        )
        wait_until(lambda: not cluster.processes(), 60)
        assert contents(node2) == {"large": "first"}

        # What is set aside stays on its own disk, which may be far larger than the home's.
        (work / "large").unlink()
        assert f"in {HOME}/runs/.pytorch-mpi-set-aside-" in succeeded(sync(node1)).stderr


@pytest.mark.parametrize("command", ["sync", "collect"])
def test_a_copy_that_was_cut_short_goes_on_from_what_had_arrived(cluster, node1, command):
    node2, hosts = cluster.hosts[1], cluster.write("chosen", "node2\n")
    source, target = (node1, node2) if command == "sync" else (node2, node1)
    fill = "mkdir -p runs/data; for n in 1 2 3; do head -c 10M /dev/urandom >runs/data/$n; done"
    succeeded(source.run("sh", "-c", fill))
    words = [node1.prefix / "bin/pytorch-mpi", command, f"--hostfile={hosts}", "runs/data"]

    def carried():
        shown = cluster.on_switch(f"tc -s qdisc show dev {target.interface}")
        return int(re.search(r"Sent (\d+) bytes", shown)[1])

    with cluster.limited_to("40mbit"):
        first = node1.start(*words)
        wait_until(lambda: carried() > 25 << 20)
        node1.as_root(f"kill -KILL {min(node1.processes())}")
        finish(first)
        wait_until(lambda: not cluster.processes(), 60)
        assert list(target.path("runs/data").glob("[123]")) == []
        # It must not arrive with the others.
        source.path("runs/data/1").unlink()
        succeeded(node1.run(*words))
        assert carried() < 37 << 20
    found = [
        {p.name: p.read_bytes() for p in h.path("runs/data").iterdir()} for h in (source, target)
    ]
    assert (sorted(found[1]), found[0] == found[1]) == (["2", "3"], True)
    assert list(target.path(".local/state/pytorch-mpi/partial").glob("*")) == []


@pytest.mark.parametrize("command", ["sync", "collect"])
def test_files_that_cannot_fit_are_refused_before_any_is_copied(cluster, node1, command):
    node2, hosts = cluster.hosts[1], cluster.write("chosen", "node2\n")
    source, target = (node1, node2) if command == "sync" else (node2, node1)
    succeeded(source.run("sh", "-c", "mkdir -p runs/data; head -c 9000000 /dev/zero >runs/data/a"))
    with target.small_disk(f"{HOME}/runs", "2m"):
        done = node1.pytorch_mpi(command, f"--hostfile={hosts}", "runs/data")
        assert [path for path in target.path("runs").rglob("*") if path.is_file()] == []
    assert done.returncode == 1
    assert re.search(r"needs? 9\.0 MB.* 2\.1 MB are free", done.stderr)


def test_a_shared_folder_is_noticed(cluster, node1):
    shared = cluster.scratch / "shared"
    shared.mkdir()
    shutil.chown(shared, cluster.user)
    (shared / "a").touch()
    line = f"cd {shared} && {node1.prefix}/bin/pytorch-mpi sync --hostfile ~/hosts"
    assert succeeded(node1.run("sh", "-c", line)).stderr.count("on a shared file system") == 2
    assert list(shared.iterdir()) == [shared / "a"]


def test_each_host_that_fails_is_named_and_the_others_are_served(cluster, node1, work):
    (work / "d e/a").write_text("a")
    hosts = cluster.write("chosen", "node1\nnode2\nnode3\nnode9\n")
    succeeded(cluster.hosts[2].run("mkdir", "-p", "-m555", WORK))
    done = in_work(node1, "run", "--sync", f"--hostfile={HOME}/{hosts}", "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.findall(r"(?m)^error: (\w+): (\w+ \w+)", done.stderr) == [
        ("node3", "it cannot"),
        ("node9", "its name"),
    ]
    assert [contents(host) for host in cluster.hosts[1:]] == [{"d e/a": "a"}, {}]


def test_a_synced_job_does_not_start_with_a_module_that_a_host_has_kept(cluster, node1, work):
    (work / "train.py").write_text("import model")
    (work / "model.py").write_text("print('ours')")
    succeeded(sync(node1))
    theirs = cluster.hosts[1].path(f"{WORK}/model.py")
    theirs.write_text("print('theirs')")
    done = in_work(node1, "run", "--sync", f"--hostfile={HOME}/hosts", "train.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert "error: node2: it does not have node1's version of model.py" in done.stderr


def test_a_host_that_missed_the_sync_gets_it_before_a_restart(cluster, node1, work):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec cat data; rm -f ~/away; sleep 1; exit 1"
    (work / "job.sh").write_text(script)
    (work / "data").write_text("data\n")
    options = ["--sync", "--min-hosts=2", "--max-restarts=1", f"--hostfile={HOME}/hosts"]
    # node3 can be reached only once the first attempt has removed this file.
    node1.path("away").touch()
    node1.path(".ssh/config").write_text('Match host node3 exec "test -e ~/away"\n  Port 9\n')
    try:
        done = succeeded(in_work(node1, "run", *options, "sh", "job.sh"))
    finally:
        node1.path(".ssh/config").unlink()
    assert done.stdout.count("data\n") == 3
    assert "warning: node3: nothing listens on its ssh port" in done.stderr


def test_another_system_is_refused_with_its_install_line(cluster, node1, work):
    other = "printf 'ID=ubuntu\\nVERSION_ID=20\\n' >/run/os; mount --bind /run/os /etc/os-release"
    hosts = cluster.write("chosen", "node3\n")
    with cluster.hosts[2].changed(other, "umount /etc/os-release"):
        done = in_work(node1, "sync", "--environment", f"--hostfile={HOME}/{hosts}")
    assert done.returncode == 1
    assert done.stderr.startswith("error: node3: it is ubuntu 20 on x86_64, and the environment")
    assert f"mpiforge install {node1.prefix}`" in done.stderr
    assert not cluster.hosts[2].path("runs").exists()


def test_rsync_is_lent_once_and_again_if_that_copy_is_not_whole(cluster, node1, work):
    host = cluster.hosts[1]
    lent = host.path(".cache/pytorch-mpi/rsync/rsync")
    with without_rsync(host):
        (work / "new").write_text("first")
        succeeded(sync(node1))
        whole, written_at = lent.read_bytes(), lent.stat().st_mtime_ns
        (work / "new").write_text("second")
        succeeded(sync(node1))
        assert lent.stat().st_mtime_ns == written_at
        lent.write_bytes(whole[:1000])
        (work / "new").write_text("text")
        succeeded(sync(node1))
    assert (lent.read_bytes(), contents(host)) == (whole, {"new": "text"})


@pytest.mark.full
@pytest.mark.timed
def test_two_hosts_with_only_ssh_become_nodes_and_train(cluster, node1, work):
    for name in ("train_ddp.py", "checkpoints.py"):
        shutil.copy(node1.path(name), work)
    disks = cluster.scratch / "disks"
    with ExitStack() as bare:
        bare.callback(shutil.rmtree, disks)
        for host in cluster.hosts[1:]:
            (disks / host.name).mkdir(parents=True)
            shutil.chown(disks / host.name, cluster.user)
            empty = f"mount --bind {disks / host.name} {host.prefix}"
            bare.enter_context(host.changed(empty, f"umount --lazy {host.prefix}"))
            bare.enter_context(without_rsync(host))
        training = ["run", "--sync", f"--hostfile={HOME}/hosts", "train_ddp.py", "--epochs=2"]
        assert in_work(node1, *training).stderr.count("the environment is missing") == 2

        print(succeeded(sync(node1, "--environment")).stderr)
        for options in ([], ["--environment"]) * 3:
            started = time.monotonic()
            again = succeeded(sync(node1, *options))
            figures.report(" ".join(["seconds to sync", *options]), time.monotonic() - started, 2)
            assert again.stderr.count("is up to date") == 2 + 2 * len(options)
        with (work / "checkpoints.py").open("a") as file:
            file.write("print('edited', flush=True)\n")
        trained = succeeded(in_work(node1, *training))
    assert trained.stdout.count("edited") == 3
    assert "warning" not in trained.stderr
    assert_trained_like_one_process(node1, 2, f"{WORK}/runs/ddp")
