"""Programs that name NCCL or Gloo, where the backend takes their place."""

import copy
import pickle
import sys
from datetime import timedelta
from types import SimpleNamespace

import jobs
import pytest
import torch
import torch.distributed as dist
from networks import run_behind_switch

from pytorch_mpi import jetson
from pytorch_mpi.torch.patches import replacement

without_nccl = pytest.mark.skipif(jobs.HAS_NCCL, reason="this PyTorch has its own NCCL")

RUN = [sys.executable, "-m", "pytorch_mpi", "run", "-n", "2"]
DESCRIBE = """
    def describe(group=None):
        group = group or dist.group.WORLD
        names = {each.type: group._get_backend(each).name() for each in group._device_types}
        return dist.get_backend(group), names.get("cpu"), names.get("cuda")
"""


def run(folder, launcher, source, **variables):
    script = jobs.write_script(folder, DESCRIBE, source)
    return jobs.finish(jobs.start([*launcher, script], **variables))


@without_nccl
def test_which_backend_carries_each_name(tmp_path):
    source = """
        for setting in ("", "auto", "none", "gloo", " NCCL, gloo "):
            os.environ["PYTORCH_MPI_REPLACES"] = setting
            row = []
            for name in ("nccl", "gloo", None, "cpu:gloo,cuda:nccl"):
                try:
                    dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
                except RuntimeError:
                    row.append("fails")
                    continue
                shown, on_cpu, on_gpu = describe()
                assert shown == (name or "undefined")
                row.append(f"{on_cpu}+{on_gpu}" if ":" in shown else on_cpu)
                dist.destroy_process_group()
            say(*row)
    """
    outcome = run(tmp_path, [sys.executable], source).succeeded()
    assert outcome.stdout.splitlines() == [
        "mpi gloo gloo gloo+mpi",
        "mpi gloo gloo gloo+mpi",
        "fails gloo gloo fails",
        "fails mpi mpi fails",
        "mpi mpi mpi mpi+mpi",
    ]


@pytest.mark.parametrize(
    ("setting", "backend", "carrier", "named"),
    [
        ("auto", "mpi", None, "mpi mpi"),
        ("auto", "nccl", "mpi", "nccl nccl"),
        ("auto", "nccl-lazy", "mpi", "nccl nccl"),
        ("auto", "cpu:gloo,cuda:nccl2", "cpu:gloo,cuda:mpi", "nccl nccl"),
        ("auto", "cpu:mpi,cuda:nccl", "mpi", "mpi nccl"),
        ("gloo", "cpu:gloo,cuda:nccl-lazy", "cpu:mpi,cuda:nccl-lazy", "gloo gloo"),
        ("nccl,gloo", "cuda:nccl-legacy,cpu:gloo", "mpi", "gloo nccl"),
    ],
)
def test_what_a_group_stands_in_for(monkeypatch, setting, backend, carrier, named):
    monkeypatch.setenv("PYTORCH_MPI_REPLACES", setting)
    monkeypatch.setattr(jetson, "fails_nccl", lambda: jobs.HAS_NCCL)
    assert replacement.translate(backend) == carrier
    assert replacement.named_backends(backend) == tuple(named.split())


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda options: pickle.loads(pickle.dumps(options))],
    ids=["copy", "deepcopy", "pickle"],
)
@without_nccl
def test_nccls_options_can_be_copied(duplicate):
    from torch._C._distributed_c10d import ProcessGroupNCCL

    assert ProcessGroupNCCL is dist.ProcessGroupNCCL
    options = ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout, options.config.max_ctas = timedelta(seconds=7), 8
    twin = duplicate(options)
    options._timeout, options.config.max_ctas = timedelta(seconds=9), 2
    assert type(twin) is ProcessGroupNCCL.Options
    assert (twin.backend, twin._timeout.seconds, twin.is_high_priority_stream) == ("nccl", 7, True)
    assert (twin.config.max_ctas, twin.config.min_ctas) == (8, -(2**31))


@pytest.mark.ranks(3)
def test_a_group_that_is_to_be_encrypted_is_refused():
    options = SimpleNamespace(encryption_psk="0" * 32)
    with pytest.raises(RuntimeError, match="does not encrypt"):
        dist.new_group(backend="nccl", pg_options=options)


@pytest.mark.ranks(3)
@without_nccl
def test_object_collectives_under_nccl_with_detailed_debugging():
    group, found = dist.new_group(backend="nccl"), [None] * 3
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        dist.all_gather_object(found, {"rank": dist.get_rank()}, group)
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    assert found == [{"rank": rank} for rank in range(3)]


@pytest.mark.ranks(3)
@pytest.mark.extended
def test_a_quantization_hook_on_a_group_that_has_two_backends():
    from torch.distributed.algorithms.ddp_comm_hooks import quantization_hooks

    group, model = dist.new_group(backend="cpu:nccl,cuda:gloo"), torch.nn.Linear(4, 1, bias=False)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    wrapped.register_comm_hook(group, quantization_hooks.quantization_pertensor_hook)
    wrapped(torch.arange(4.0) * (dist.get_rank() + 1)).sum().backward()
    torch.testing.assert_close(model.weight.grad[0], torch.arange(4.0) * 2, atol=0.05, rtol=0)


@pytest.mark.extended
def test_a_command_that_makes_a_group_and_then_runs_its_script_as_a_child(tmp_path):
    """`trl sft` does that, and on a CPU Accelerate chooses the backend as this script does."""
    source = """
        import subprocess
        is_child = sys.argv[1:] == ["child"]
        if is_child:
            try:
                dist.init_process_group("mpi")
            except RuntimeError as error:
                assert f"`pytorch-mpi run {__file__} ...`" in str(error)
        dist.init_process_group("mpi" if dist.is_mpi_available() else "gloo")
        tensor = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(tensor)
        say(is_child, dist.get_rank(), *describe()[:2], tensor.item())
        if not is_child:
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    outcome = run(tmp_path, [*RUN, "--backend", "mpi"], source).succeeded()
    assert outcome.lines == [
        "False 0 mpi mpi 3",
        "False 1 mpi mpi 3",
        "True 0 gloo mpi 3",
        "True 1 gloo mpi 3",
    ]


@pytest.mark.extended
@without_nccl
def test_what_programs_ask_of_nccl(tmp_path):
    source = """
        import warnings
        warnings.filterwarnings("error", ".*NCCL")
        assert not dist.is_nccl_available()  # Or a program that falls back on Gloo would not.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas = 8
        dist.init_process_group(dist.Backend.NCCL, pg_options=options)
        assert dist.is_nccl_available() and dist.is_backend_available("nccl")
        assert (2, 10) <= torch.cuda.nccl.version() and dist.get_backend_config() == "cuda:nccl"
        mesh = dist.init_device_mesh("cpu", (1, 2))
        groups = [dist.new_group(pg_options=options), mesh.get_group(1)]
        groups += [dist.new_group([dist.get_rank()], use_local_synchronization=True)]
        for group in groups:
            tensor = torch.ones(1)
            dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
            assert describe(group)[:2] == ("nccl", "mpi") and tensor.item() == 1
        dist.barrier(device_ids=[0])
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=50))
        with torch.profiler.profile():  # It and the logger of failures ask for NCCL's version.
            dist.barrier()
        try:
            dist.broadcast(tensor, 5)
        except (ValueError, RuntimeError):
            say(*(os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")))
        dist.destroy_process_group()
        dist.init_process_group()
        assert describe()[0] == "mpi"
    """
    outcome = run(tmp_path, [*jobs.mpirun(2), sys.executable], source).succeeded()
    assert outcome.lines == ["0 0 2", "1 1 2"]
    said = [line for line in outcome.stderr.splitlines() if "pytorch-mpi" in line]
    assert said == ['pytorch-mpi: the mpi backend carries "nccl", since this PyTorch has no NCCL.']


@pytest.mark.extended
@pytest.mark.parametrize(
    ("options", "carrier", "said"),
    [([], "gloo", '"gloo" carries this job'), (["--backend", "mpi"], "mpi", 'carries "gloo"')],
)
def test_run_says_which_backend_has_the_job(tmp_path, options, carrier, said):
    source = """
        dist.init_process_group("gloo")
        dist.monitored_barrier()
        say(*describe()[:2], dist.is_nccl_available())
    """
    outcome = run(tmp_path, [*RUN, *options], source).succeeded()
    assert outcome.lines == [f"gloo {carrier} {carrier == 'mpi' or jobs.HAS_NCCL}"] * 2
    assert outcome.stderr.count(said) == outcome.stderr.count("pytorch-mpi") == 1


def test_the_line_of_a_dry_run_has_the_backend():
    outcome = jobs.finish(jobs.start([*RUN, "--backend=mpi", "--dry-run", "true"])).succeeded()
    assert " -x PYTORCH_MPI_REPLACES=nccl,gloo " in outcome.stdout


@pytest.mark.extended
def test_a_program_that_numbers_itself_otherwise_than_mpirun(tmp_path):
    """Each rank is first a job of its own. In a second run, both claim to be rank 0 of 2."""
    launcher = [*jobs.mpirun(2), sys.executable]
    alone = """
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        say(dist.get_rank(), dist.get_world_size())
    """
    assert run(tmp_path, launcher, alone).succeeded().lines == ["0 1", "0 1"]
    outcome = run(tmp_path, launcher, "dist.init_process_group('nccl')", RANK=0, WORLD_SIZE=2)
    assert outcome.status != 0
    assert "takes this process for rank 0 of 2, but MPI made this process rank 1" in outcome.stderr


@pytest.mark.extended
def test_an_nccl_script_under_plain_mpirun_on_three_hosts(tmp_path):
    (tmp_path / "hosts").write_text("".join(f"10.77.0.{host} slots=1\n" for host in "123"))
    command = ["mpirun", "--bind-to", "none", "--hostfile", tmp_path / "hosts", sys.executable]
    outcome = run_behind_switch(
        tmp_path, 3, [*command, jobs.HERE / "programs/nccl_training.py", "ddp"]
    )
    assert outcome.lines == [f"{r} {r} host{r + 1} pytorch_mpi._C True" for r in range(3)]
