"""Loading, launchers, settings, and living with mpi4py."""

import re
import shutil
import sys
from pathlib import Path

import jobs
import pytest
import torch

from pytorch_mpi import settings, version
from pytorch_mpi.torch import origin

EXAMPLE = jobs.HERE.parents[1] / "examples" / "all_reduce.py"

ASK_FOR_MPI = """
    say(dist.is_mpi_available())
    try:
        dist.init_process_group("mpi")
    except (RuntimeError, ValueError) as error:
        say(error)
"""


@pytest.mark.parametrize(("ranks", "total"), [(None, 0.0), (4, 6.0)])
def test_example(ranks, total):
    command = [*(jobs.mpirun(ranks) if ranks else []), sys.executable, EXAMPLE]
    outcome = jobs.finish(jobs.start(command)).succeeded()
    size = ranks or 1
    assert outcome.lines == [f"rank {rank} of {size}: {4 * [total]}" for rank in range(size)]
    assert outcome.stderr == ""


def test_import_loads_no_mpi_and_a_refusal_can_be_mended(tmp_path):
    source = """
        say(dist.is_mpi_available(), "pytorch_mpi._C" in sys.modules)
        assert "pytorch_mpi.jobs" not in sys.modules  # It would slow `import torch` down.
        try:
            dist.init_process_group("mpi", rank=1, world_size=4)
        except RuntimeError as error:
            say(error)
        dist.init_process_group("mpi")
        say(dist.get_world_size(), "pytorch_mpi._C" in sys.modules)
    """
    before, refusal, after = jobs.run_script(tmp_path, source).succeeded().stdout.splitlines()
    assert (before, after) == ("True False", "1 True")
    assert "4 processes" in refusal
    assert "mpirun" in refusal


@pytest.mark.parametrize("first", ["mpi4py", "torch"])
@pytest.mark.extended
def test_either_library_may_start_mpi(tmp_path, first):
    starts = ["from mpi4py import MPI", "dist.init_process_group('mpi')"]
    rest = """
        import atexit
        def finish():
            tensor = torch.ones(1)
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            dist.destroy_process_group()
            say(tensor.item(), MPI.COMM_WORLD.allreduce(5))
        atexit.register(finish)
    """
    script = jobs.write_script(tmp_path, *starts[:: 1 if first == "mpi4py" else -1], rest)
    outcome = jobs.finish(jobs.start([*jobs.mpirun(2), sys.executable, script])).succeeded()
    assert (outcome.lines, outcome.stderr) == (["2.0 10", "2.0 10"], "")


def test_mpi4py_without_thread_support_is_named(tmp_path):
    outcome = jobs.run_script(
        tmp_path,
        "    from mpi4py import MPI" + ASK_FOR_MPI,
        **{"MPI4PY_RC_THREAD_LEVEL": "funneled"},
    )
    assert 'leave mpi4py.rc.thread_level at "multiple"' in outcome.succeeded().stdout


@pytest.mark.parametrize(
    ("variables", "size", "for_mpi", "for_nccl"),
    [
        ("", -1, False, True),
        ("", 2, True, True),
        ("WORLD_SIZE=2", -1, True, True),
        ("SLURM_STEP_NUM_TASKS=2", -1, True, True),
        ("SLURM_STEP_NUM_TASKS=2 PMIX_RANK=0", 2, False, False),
        ("SLURM_STEP_NUM_TASKS=2 PMI_RANK=0", 2, False, True),
        ("OMPI_COMM_WORLD_SIZE=2", -1, False, False),
        ("OMPI_COMM_WORLD_SIZE=2", 0, False, False),
        ("OMPI_COMM_WORLD_SIZE=2", 4, False, True),
        ("OMPI_COMM_WORLD_SIZE=1", 4, True, True),
        ("OMPI_COMM_WORLD_SIZE=2 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x", -1, True, True),
        ("OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=0 PYTORCH_MPI_CLAIMED_RANK=1:0", 2, False, True),
    ],
)
def test_which_jobs_start_an_mpi_of_their_own(variables, size, for_mpi, for_nccl):
    its = origin.of(dict(each.split("=") for each in variables.split()), process=2)
    found = [
        its.needs_bootstrap(size, is_replacement=each, is_child=False) for each in (False, True)
    ]
    assert found == [for_mpi, for_nccl]


@pytest.mark.parametrize(
    ("variables", "blamed"),
    [
        ({}, None),
        ({"SLURM_NTASKS": "4"}, None),  # A batch script that runs plain Python.
        ({"SLURM_STEP_NUM_TASKS": "4"}, "srun without --mpi=pmix"),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "0"}, None),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE is set"),
        ({"WORLD_SIZE": "many"}, None),
        ({"WORLD_SIZE": "2", "OMPI_COMM_WORLD_SIZE": "2"}, None),
        ({"WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "x"}, None),
        ({"WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "x", "PMIX_RANK": "0"}, "torchrun"),
    ],
)
def test_launchers_are_told_apart(variables, blamed):
    reason = origin.of(variables, process=2).unavailable_reason()
    assert blamed in reason if blamed else reason is None


@pytest.mark.extended
def test_launcher_of_another_mpi_is_not_a_world_of_one(tmp_path):
    outcome = jobs.run_script(tmp_path, ASK_FOR_MPI, PMI_RANK=0, PMI_SIZE=2)
    assert "the launcher of a different MPI" in outcome.stdout, outcome


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PYTORCH_MPI_BACKEND", "ours"),
        ("PYTORCH_MPI_COMPRESSION", "zstd"),
        ("PYTORCH_MPI_CHUNK_BYTES", "1M"),
        ("PYTORCH_MPI_CHUNK_BYTES", "15"),
        ("PYTORCH_MPI_CHUNK_BYTES", str(2**31)),
        ("PYTORCH_MPI_DEVICE_PATH", "cuda"),
        ("PYTORCH_MPI_DEVICE_WAIT", "gpu"),
        ("PYTORCH_MPI_LOG", "yes"),
        ("PYTORCH_MPI_REPLACES", "none,gloo"),
        ("PYTORCH_MPI_REPLACES", "ucc"),
    ],
)
def test_bad_setting_is_named_with_its_remedy(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'. Set it to"):
        settings.read()


@pytest.mark.extended
def test_ranks_must_agree_on_settings(tmp_path):
    differ = """
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        os.environ["PYTORCH_MPI_DEVICE_PATH"] = "direct"
    """
    outcome = jobs.run_script(tmp_path, differ + ASK_FOR_MPI, ranks=2).succeeded()
    assert outcome.stdout.count("DEVICE_PATH is staged on rank 0 but direct on rank 1") == 2


def test_builtin_leaves_pytorch_untouched(tmp_path):
    source = """
        built_in = getattr(torch._C._distributed_c10d, "ProcessGroupMPI", None)
        say(getattr(dist.distributed_c10d, "ProcessGroupMPI", None) is built_in)
        say(dist.is_mpi_available() == (built_in is not None))
    """
    outcome = jobs.run_script(tmp_path, source, PYTORCH_MPI_BACKEND="builtin")
    assert outcome.succeeded().lines == ["True", "True"]


@pytest.mark.parametrize("line", [0, 1], ids=["version", "revision"])
def test_another_pytorch_still_imports_and_says_what_to_reinstall(tmp_path, line):
    copy = shutil.copytree(Path(settings.__file__).parent, tmp_path / "pytorch_mpi")
    built_for = (copy / "built_for.txt").read_text().splitlines()
    built_for[line] = "1.2.3"
    (copy / "built_for.txt").write_text("\n".join(built_for))
    outcome = jobs.run_script(tmp_path, ASK_FOR_MPI).succeeded()
    available, message = outcome.stdout.splitlines()
    assert (available, outcome.stderr) == ("False", "")
    assert "1.2.3" in message.partition("but this is PyTorch")[0]
    assert "Reinstall it" in message


def test_the_version_names_the_project_pytorch_and_the_protocols():
    repository = jobs.HERE.parents[1]
    project = re.search(r'(?m)^version = "(.*)"', (repository / "pyproject.toml").read_text())[1]
    header = (repository / "backend/csrc/core/transports/transport.hpp").read_text()
    wire = re.search(r"kWireProtocol = (\d+)", header)[1]
    assert jobs.finish(jobs.start(["pytorch-mpi", "--version"])).succeeded().stdout == (
        f"pytorch-mpi {project} (built for PyTorch {torch.__version__}, wire protocol {wire}, "
        f"agent protocol {version.AGENT_PROTOCOL})\n"
    )
