"""vLLM's own CUDA communicator gives right values through the plug-in, where NCCL would fail."""

import hashlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import cuda_jobs
import jobs
import pytest
import stand_in
import vllm_releases
from test_cuda_nccl_choice import as_board
from test_workers import free_port

pytestmark = [pytest.mark.vllm, *cuda_jobs.marks, stand_in.required]
PROGRAM = jobs.HERE / "programs/vllm_calls.py"


def kept(name, install):
    """Outside the environment, whose other tests must not see these."""
    folder = jobs.HERE / "build" / f"{name}-{sys.implementation.cache_tag}"
    if not (folder / "installed").exists():
        install("--target", folder, "--upgrade", "--no-compile")
        (folder / "installed").touch()
    return folder


@pytest.fixture(scope="module", params=vllm_releases.FOR_CUDA, ids=lambda release: release[0])
def vllm(request):
    """Return the folders for PYTHONPATH."""
    digest = hashlib.sha256(vllm_releases.REQUIREMENTS.read_bytes()).hexdigest()[:8]
    python, release = sys.executable, request.param
    return [
        kept(
            release[0].replace("==", "-"), lambda *to: vllm_releases.install(python, release, *to)
        ),
        kept(f"for-vllm-{digest}", lambda *to: vllm_releases.install_requirements(python, *to)),
    ]


def run(folder, vllm, board, program, wait="host", *, by_hand=False):
    """The ranks are started as `serve` starts them, or else one by one, without a launcher."""
    variables = cuda_jobs.variables(wait, LD_LIBRARY_PATH=stand_in.NVML, **cuda_jobs.LATE)
    variables["PYTHONPATH"] = ":".join(map(str, [variables["PYTHONPATH"], PROGRAM.parent, *vllm]))
    variables |= {"BOARDS": ",".join([board] * 3), "MASTER_PORT": free_port()}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": 1, "HF_HUB_OFFLINE": 1}
    variables |= {"VLLM_CACHE_ROOT": folder, "PYTORCH_MPI_LOG": 1, "NCCL_SOCKET_IFNAME": "lo"}
    command = [*as_board(folder), sys.executable, *program]
    if by_hand:
        started = [jobs.start(command, RANK=rank, **variables) for rank in range(3)]
    else:
        started = [
            jobs.start([*jobs.mpirun(3), *command], PYTORCH_MPI_CHILD_IS_RANK=1, **variables)
        ]
    with ThreadPoolExecutor() as pool:
        outcomes = [each.succeeded() for each in pool.map(jobs.finish, started)]
    said = re.findall(r"(?m)^@ (.*?) *$", "".join(each.stdout for each in outcomes))
    return said, "".join(each.stderr for each in outcomes)


@pytest.mark.parametrize("wait", cuda_jobs.WAITS)
def test_every_call_is_right_on_an_orin(tmp_path, vllm, wait):
    said, errors = run(tmp_path, vllm, "orin", [PROGRAM, "with_tensor_parallelism"], wait)
    assert said == ["unchecked:"] * 3
    assert 'carries "nccl", since NCCL does not work on this Jetson' in errors
    for call in ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "send"):
        assert set(re.findall(rf"rank (\d): {call}\w* on cuda", errors)) == set("012")


def test_a_pipeline_that_is_started_by_hand_keeps_its_graphs(tmp_path, vllm):
    said, _ = run(tmp_path, vllm, "orin", [PROGRAM, "as_a_pipeline"], by_hand=True)
    assert said == ["graphs: FULL_AND_PIECEWISE"] * 3


def test_vllm_keeps_nccl_where_that_works(tmp_path, vllm):
    """It stops before vLLM's groups, since NCCL itself cannot connect here."""
    source = """
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins
    load_general_plugins()
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    # Without this option, the group would connect as it is made.
    dist.init_process_group("nccl", rank=rank, world_size=3, enable_reconfigure=True)
    say("@", current_platform.get_device_communicator_cls(), "VLLM_DISABLE_PYNCCL" in os.environ)
    """
    said, _ = run(tmp_path, vllm, "thor", [jobs.write_script(tmp_path, source)])
    own = "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"
    assert said == [f"{own} False"] * 3


def test_a_pytorch_without_nccl_does_not_fall_back_to_gloo(tmp_path, vllm):
    source = """
    import vllm_calls
    from pytorch_mpi.torch.patches import replacement
    replacement._HAS_NCCL = False
    say("@", *vllm_calls.as_a_pipeline(), dist.get_backend())
    """
    said, _ = run(tmp_path, vllm, "thor", [jobs.write_script(tmp_path, source)])
    assert said == ["graphs: FULL_AND_PIECEWISE nccl"] * 3


def test_a_release_with_another_interface_is_refused(tmp_path, vllm):
    source = """
    import pytest, vllm_calls
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    PyNcclCommunicator.gather = lambda self, tensor: None
    PyNcclCommunicator.send = lambda self, dst, tensor, stream=None: None
    with pytest.raises(RuntimeError) as refusal:
        vllm_calls.start(3, 1)
    say("@", refusal.value)
    """
    said, _ = run(tmp_path, vllm, "orin", [jobs.write_script(tmp_path, source)])
    assert len(said) == 3
    assert "releases in PyNcclCommunicator.gather, PyNcclCommunicator.send. Upgrade" in said[0]
    tested = (re.search(r"\d+\.\d+", name)[0] for name, _ in vllm_releases.FOR_CUDA)
    assert said[0].endswith(f"which are {' and '.join(tested)}.")
