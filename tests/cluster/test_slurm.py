"""The batch script under a real Slurm, whose daemons run on the test hosts."""

import json
import os
import time

import pytest
from testbed import succeeded, wait_until
from training import assert_trained_like_one_process
from watching import await_silence

CONFIGURATION = """\
ClusterName=testbed
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
SlurmctldLogFile=/run/slurmctld.log
SlurmdLogFile=/run/slurmd.log
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node[1-3] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(testbed):
    node1, key = testbed.hosts[0], os.urandom(32).hex()
    for host in testbed.hosts:
        host.path("/run/slurm.conf").write_text(CONFIGURATION)
        # The hosts have no cgroups, and this plug-in alone does not look for them until it is used.
        host.path("/run/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        host.as_root(
            f"mkdir /run/munge /run/slurm-spool; (umask 77; echo {key} >/run/munge.key);"
            "munged --key-file /run/munge.key --log-file /run/munged.log --seed-file /run/seed"
        )
    node1.as_root("SLURM_CONF=/run/slurm.conf slurmctld")
    for host in testbed.hosts:
        host.as_root("SLURM_CONF=/run/slurm.conf slurmd")
    env = {"SLURM_CONF": "/run/slurm.conf", "PATH": f"{testbed.prefix}/bin:/usr/bin"}
    wait_until(lambda: node1.run("sinfo", "-ho", "%D %t", env=env).stdout == "3 idle\n", 60)
    yield lambda *command: node1.run(*command, env=env)
    for host in testbed.hosts:
        host.as_root("kill $(cat /run/slurm*.pid /run/munge/munged.pid)")


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        pytest.param(
            ["--nodes=1", "--ntasks-per-node=2", "--nodelist=node1"], 2, marks=pytest.mark.full
        ),
        (["--nodes=3"], 3),
    ],
    ids=["one node", "three nodes"],
)
def test_the_batch_script_trains_without_ssh(slurm, node1, options, ranks):
    with node1.moved("/home/trainer/.ssh"):
        words = ["--parsable", "--output=job.log", *options, "train.sbatch", "--epochs=3"]
        job = succeeded(slurm("sbatch", *words)).stdout.strip()
        # `sbatch --wait` looks only every 32 seconds.
        wait_until(lambda: time.sleep(1) or not succeeded(slurm("squeue", "--noheader")).stdout)
    log = node1.path("job.log").read_text()
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job).stdout, log
    assert log.startswith(f"{ranks} ranks on cpu")
    assert_trained_like_one_process(node1, 3, "runs/ddp")


def test_an_allocation_without_the_launchers_machine(slurm):
    salloc = ["salloc", "--quiet", "--nodelist=node[2-3]", "--nodes=2", "--ntasks-per-node=2"]
    listing = succeeded(slurm(*salloc, "pytorch-mpi", "hosts")).stdout
    assert listing == "node2 slots=2\nnode3 slots=2\n"
    done = slurm(*salloc, "pytorch-mpi", "run", "sh", "-c", "echo $RANK $(hostname)")
    assert sorted(succeeded(done).stdout.split("\n")) == [
        "",
        "0 node2",
        "1 node2",
        "2 node3",
        "3 node3",
    ]


def test_secrets_stay_on_the_launchers_host_although_srun_would_pass_them_on(slurm, cluster):
    sent = {"LR": "a\n'b'", "HF_TOKEN": "named"}
    kept = {"WANDB_API_KEY": "hidden", "CUDA_VISIBLE_DEVICES": "hidden", "SSH_AUTH_SOCK": "hidden"}
    exports = [f"{name}={value}" for name, value in (sent | kept).items()]
    script = 'python show.py "$@"; mkdir -p runs; ps -eww e >runs/processes'
    run = ["pytorch-mpi", "run", "-x", "HF_TOKEN", "sh", "-c", script, "sh", *sent, *kept]
    done = succeeded(slurm("salloc", "--quiet", "--nodes=3", "env", *exports, *run))
    ranks = {facts["host"]: facts for facts in map(json.loads, done.stdout.splitlines())}
    for host, own in ("node1", kept), ("node2", dict.fromkeys(kept)):
        assert {name: ranks[host][name] for name in sent | kept} == sent | own
    for host in cluster.hosts[1:]:
        lines = host.path("runs/processes").read_text().splitlines()
        assert any("agent.main" in line and " SLURM_JOB_ID=" in line for line in lines)
        assert not [line for line in lines if "=hidden" in line]
    assert "unless -x names them: WANDB_API_KEY\n" in done.stderr


def test_sync_goes_through_srun(slurm, cluster, node1):
    succeeded(node1.run("sh", "-c", "mkdir -p runs/w; head -c 3000000 /dev/urandom >runs/w/a"))
    with node1.moved("/home/trainer/.ssh"):
        succeeded(slurm("sh", "-c", "cd runs/w; salloc --quiet --nodes=3 pytorch-mpi sync"))
    assert len({host.path("runs/w/a").read_bytes() for host in cluster.hosts}) == 1


def test_a_folder_is_shared_and_collected_through_srun(slurm, cluster, node1):
    write = "head -c 3000000 /dev/urandom | tee runs/own/$RANK >runs/shared/$RANK"
    run = f"pytorch-mpi run --share runs/shared sh -c 'mkdir -p runs/own; {write}'"
    with node1.moved("/home/trainer/.ssh"):
        line = f"{run} && pytorch-mpi collect runs/own"
        succeeded(slurm("salloc", "--quiet", "--nodes=3", "sh", "-c", line))
    for rank, host in enumerate(cluster.hosts):
        places = (host, "own"), (node1, "own"), (node1, "shared")
        [data] = {each.path(f"runs/{name}/{rank}").read_bytes() for each, name in places}
        assert (len(data), host.mounts()) == (3_000_000, [])


def test_starting_the_launcher_in_every_task_is_refused(slurm):
    done = slurm("srun", "--nodes=1", "--ntasks=2", "pytorch-mpi", "run", "show.py")
    assert done.returncode == 2
    assert "Leave mpirun or srun out" in done.stderr


def test_plain_srun_needs_neither_pmix_nor_an_address(slurm, cluster):
    source = """
import os, socket, torch, torch.distributed as dist
dist.init_process_group("mpi")
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
numbers = [os.environ[name] for name in ("SLURM_PROCID", "RANK", "LOCAL_RANK")]
os.write(1, f"{numbers} {dist.get_rank()} {socket.gethostname()} {total}\\n".encode())
"""
    hosts = ["--nodelist=node[2-3]", "--nodes=2", "--ntasks=3", "--distribution=cyclic"]
    done = succeeded(slurm("srun", "--mpi=none", *hosts, "python", "-c", source))
    assert sorted(done.stdout.splitlines()) == [
        f"{[str(rank), str(rank), str(rank // 2)]} {rank} node{2 + rank % 2} 3" for rank in range(3)
    ]
    await_silence(cluster)


@pytest.mark.full
@pytest.mark.parametrize(
    "how", [["--batch", "--signal=TERM"], ["--batch", "--signal=USR1"], ["--signal=USR1"]], ids=str
)
def test_the_batch_script_saves_at_slurms_warning(slurm, node1, how):
    words = ["--parsable", "--output=warned.log", "--nodes=2", "train.sbatch", "--epochs=100000"]
    job, log = succeeded(slurm("sbatch", *words)).stdout.strip(), node1.path("warned.log")
    wait_until(lambda: log.exists() and "epoch 1:" in log.read_text(), 120)
    succeeded(slurm("scancel", *how, job))
    wait_until(lambda: time.sleep(1) or not succeeded(slurm("squeue", "--noheader")).stdout, 60)
    said = log.read_text()
    log.unlink()
    assert "saved after" in said, said
