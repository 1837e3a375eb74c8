"""NCCL keeps a job unless one of its hosts cannot use it. No test lets NCCL itself connect."""

import os
import re
import shlex
import sys

import cuda_jobs
import jobs
import pytest
import stand_in
import torch.distributed as dist
from networks import run_behind_switch
from test_workers import free_port

pytestmark = [
    *cuda_jobs.marks,
    stand_in.required,
    pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch has no NCCL"),
]

# Runs a command on a machine that looks like the board in $BOARDS for its rank.
AS_BOARD = """
board=$(echo "$BOARDS" | cut -d , -f $((${RANK:-$OMPI_COMM_WORLD_RANK} + 1)))
export STAND_IN_NVML=$board
[ "$board" != spark ] || exec "$@"
[ "$board" != plain ] || PYTORCH_MPI_BACKEND=builtin exec "$@"
[ "$board" != old ] || unset LD_LIBRARY_PATH
mount='mount -t overlay -o "lowerdir=$0:/etc" overlay /etc && exec "$@"'
exec unshare --mount sh -c "$mount" "$(dirname "$0")/etc" "$@"
"""
REPORT = """
    def report(group):
        tensor, carrier = torch.ones(1).cuda(), group._get_backend(torch.device("cuda")).name()
        if carrier == "mpi":
            dist.all_reduce(tensor, group=group)
        say("@", carrier, tensor.item())
"""
BY_DEFAULT = """
    dist.init_process_group("nccl")
    report(dist.group.WORLD)
    report(dist.new_group())
"""
LATER = """
    dist.init_process_group("gloo")
    for _ in range(2):
        report(dist.new_group(backend="nccl"))
    dist.destroy_process_group()
"""


def as_board(folder):
    (folder / "etc").mkdir()
    (folder / "etc/nv_tegra_release").touch()
    (folder / "as-board").write_text(AS_BOARD)
    return ["sh", folder / "as-board"]


def run_on_boards(folder, boards, launcher, source):
    program = [*as_board(folder), sys.executable, jobs.write_script(folder, REPORT, source)]
    port, variables = free_port(), cuda_jobs.variables("host", LD_LIBRARY_PATH=stand_in.NVML)
    variables |= {"BOARDS": boards}
    if launcher == "mpirun":
        (folder / "hosts").write_text("10.77.0.1\n10.77.0.2\n")
        command = ["mpirun", "--bind-to", "none", "--hostfile", folder / "hosts", "-N", "1"]
        command += ["sh", "-c", 'RANK=$OMPI_COMM_WORLD_RANK exec "$@"', "-", *program]
        variables |= {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2}
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--no-python"]
        torchrun += ["--master-addr=10.77.0.1", f"--master-port={port}"]
        first, second = (
            shlex.join(map(os.fspath, [*torchrun, f"--node-rank={rank}", *program]))
            for rank in (0, 1)
        )
        second = shlex.join([f"{folder}/remote-shell", "10.77.0.2", second])
        command = ["sh", "-c", f"{second} & {first} && wait $!"]
    outcome = run_behind_switch(folder, 2, command, **variables)
    return re.findall(r"@ (\w+ \d)", outcome.stdout), outcome.stderr


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
@pytest.mark.parametrize(
    ("boards", "reason"),
    [
        ("thor,spark", None),
        ("orin,thor", "NCCL does not work on this Jetson"),
        ("thor,orin", "on host2, NCCL does not work on this Jetson"),
        ("spark,old", "on host2, NCCL does not work on this Jetson"),
    ],
)
def test_all_hosts_replace_nccl_if_one_must(tmp_path, launcher, boards, reason):
    said, errors = run_on_boards(tmp_path, boards, launcher, BY_DEFAULT)
    assert said == ["mpi 2" if reason else "nccl 1"] * 4
    assert re.findall('carries "nccl", since (.*)\\.', errors) == [reason] * bool(reason)


@pytest.mark.parametrize(("boards", "result"), [("thor,thor", "nccl 1"), ("thor,orin", "mpi 2")])
def test_they_agree_for_a_later_group_too(tmp_path, boards, result):
    assert run_on_boards(tmp_path, boards, "torchrun", LATER)[0] == [result] * 4


def test_a_host_without_our_backend_does_not_stop_a_job_on_nccl(tmp_path):
    source = "from pytorch_mpi.torch import nccl_agreement; nccl_agreement._PATIENCE = 1"
    said, errors = run_on_boards(tmp_path, "spark,plain", "torchrun", f"    {source}{BY_DEFAULT}")
    assert said == ["nccl 1"] * 4
    assert "rank 0 keeps NCCL, although some rank has not said" in errors


def test_an_orin_that_comes_after_the_decision_raises_and_the_next_try_agrees(tmp_path):
    source = """
    import pytest
    from pytorch_mpi.torch import nccl_agreement
    nccl_agreement._PATIENCE = 0
    store = dist.FileStore(os.path.dirname(__file__) + "/store")
    if os.environ["RANK"] == "1":
        store.wait(["decided"])
        with pytest.raises(RuntimeError, match="Set PYTORCH_MPI_REPLACES=nccl on every host"):
            dist.init_process_group("nccl")
        store.set("refused", "yes")
    else:
        dist.init_process_group("nccl")
        report(dist.group.WORLD)
        store.set("decided", "yes")
        store.wait(["refused"])
        dist.destroy_process_group()
    dist.init_process_group("nccl")  # On the same store, as after a restart.
    report(dist.group.WORLD)
    """
    said, _ = run_on_boards(tmp_path, "thor,orin", "torchrun", source)
    assert said == ["nccl 1", "mpi 2", "mpi 2"]


def test_an_orin_takes_every_spelling_of_nccl_with_its_options(tmp_path):
    source = """
    from torch.distributed.device_mesh import init_device_mesh
    for name in ("nccl", None, "cpu:gloo,cuda:nccl"):
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        dist.init_process_group(name, pg_options=options, device_id=torch.device("cuda:0"))
        report(init_device_mesh("cuda", (1, 2)).get_group(1))
        dist.barrier(device_ids=[0])
        dist.destroy_process_group()
    """
    assert run_on_boards(tmp_path, "orin,orin", "torchrun", source)[0] == ["mpi 2"] * 6
