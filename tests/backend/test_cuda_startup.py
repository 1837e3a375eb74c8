"""Which GPU a rank touches, and what its start-up order changes."""

import json
import re
import signal
import sys

import cuda_jobs
import jobs
import pytest
import stand_in

pytestmark = cuda_jobs.marks


@stand_in.required
@pytest.mark.parametrize(
    ("wait", "path"), [("host", "staged"), ("stream", "staged"), ("stream", "direct")]
)
def test_a_rank_on_device_1_never_touches_device_0(tmp_path, wait, path):
    source = """
        import gc, stand_in
        from pytorch_mpi.doctor import gpu_cases
        torch.cuda.set_device(1)
        dist.init_process_group("mpi")
        for name, case in gpu_cases.CASES.items():
            if name in ("all reduce", "broadcast", "send and receive"):
                case()
        # Our threads are left with the last references to handles, futures, tensors and a group.
        group, peer = dist.new_group(), 1 - dist.get_rank()
        torch.cuda._sleep(200_000_000)
        new = lambda: torch.empty(50_000, device="cuda")
        dist.all_reduce(new(), group=group, async_op=True)
        dist.all_reduce(new(), group=group, async_op=True).get_future().then(lambda f: f.value())
        dist.broadcast(new(), 0, group, async_op=True).get_future()
        dist.isend(new(), peer, group).get_future()
        dist.irecv(new(), peer, group).get_future()
        dist.destroy_process_group(group)
        del group
        gc.collect()
        time.sleep(1)
        dist.barrier()
        say(stand_in.devices_touched())
    """
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_DEVICE_PATH=path)
    assert jobs.run_script(tmp_path, source, 2, **variables).succeeded().lines == ["[1]", "[1]"]


@stand_in.required
@pytest.mark.parametrize(("path", "transport"), [("staged", "sm"), ("direct", "smcuda")])
@pytest.mark.parametrize("order", ["device first", "MPI first"])
def test_the_transport_is_the_same_in_either_order(tmp_path, path, transport, order):
    source = f"""
        import stand_in
        rank = int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])
        if {order == "device first"}:
            torch.cuda.set_device(rank)
            torch.ones(1).cuda()
        dist.init_process_group("mpi")
        dist.barrier()
        say(rank, stand_in.devices_touched(), "OMPI_MCA_btl_smcuda_exclusivity" in os.environ)
    """
    variables = cuda_jobs.variables("host", PYTORCH_MPI_DEVICE_PATH=path)
    outcome = jobs.run_script(tmp_path, source, 2, OMPI_MCA_btl_base_verbose=20, **variables)
    is_cpu_only = (path, order) == ("staged", "MPI first")
    assert outcome.succeeded().lines == [f"{r} {[] if is_cpu_only else [r]} False" for r in (0, 1)]
    assert set(re.findall(r"Using (\w+) btl for send", outcome.stderr)) == {"self", transport}


@stand_in.required
def test_the_log_tells_the_path_and_the_host_may_not_touch_the_gpu(tmp_path):
    source = """
        import ctypes
        dist.init_process_group("mpi")
        tensor = torch.ones(2).cuda()
        for each in (tensor, tensor, torch.ones(2)):
            dist.broadcast(each, 0)
        dist.all_reduce(tensor)
        ctypes.string_at(tensor.data_ptr(), 1)
    """
    variables = cuda_jobs.variables("stream", PYTORCH_MPI_DEVICE_PATH="direct", PYTORCH_MPI_LOG=1)
    outcome = jobs.run_script(tmp_path, source, **variables)
    assert re.findall("pytorch-mpi rank 0: (.*)", outcome.stderr) == [
        "broadcast on cuda:0: device memory handed directly to MPI",
        "broadcast on cpu: host memory",
        "all_reduce on cuda:0: staged through pinned host memory; the stream waits",
    ]
    assert outcome.status == -signal.SIGSEGV


def test_a_mesh_on_gloo_and_mpi_with_a_bound_device(tmp_path):
    source = """
        from torch.distributed.device_mesh import init_device_mesh
        torch.cuda.set_device(0)
        dist.init_process_group("cpu:gloo,cuda:mpi", device_id=torch.device("cuda:0"))
        group = init_device_mesh("cuda", (1, 2)).get_group(1)
        tensor = torch.ones(3).cuda()
        dist.all_reduce(tensor, group=group)
        say(tensor.tolist(), type(group._get_backend(tensor.device)).__module__)
        dist.destroy_process_group()
    """
    outcome = jobs.run_script(tmp_path, source, 2, **cuda_jobs.variables("host")).succeeded()
    assert outcome.stdout.count("[2.0, 2.0, 2.0] pytorch_mpi._C") == 2


def ask_the_doctor(**more):
    command = [sys.executable, "-m", "pytorch_mpi", "doctor", "--gpu", "--json"]
    command += [f"--env={name}={value}" for name, value in (stand_in.VARIABLES | more).items()]
    return json.loads(jobs.finish(jobs.start(command)).succeeded().stdout)


@stand_in.required
def test_the_doctor_advises_against_streams_whose_waits_a_watchdog_ends():
    report = ask_the_doctor(STAND_IN_WATCHDOG=4)
    assert report["gpu"]["settings"]["PYTORCH_MPI_DEVICE_WAIT"] == "host"
    failed = [(each["result"], each["failed_case"]) for each in report["gpu"]["trials"]]
    assert failed == [("passed", None), ("failed", "a peer that is 10 s late")] * 2


def test_the_doctor_checks_and_times_every_way():
    report = ask_the_doctor()
    trials, cases = report["gpu"]["trials"], {"host": 16, "stream": 18}
    assert [(each["device_path"], each["device_wait"]) for each in trials] == [
        (path, wait) for path in ("staged", "direct") for wait in cuda_jobs.WAITS
    ]
    for trial in trials if stand_in.is_needed else trials[:2]:
        assert (trial["result"], trial["cases_passed"]) == (
            "passed",
            cases[trial["device_wait"]],
        ), trial
        assert trial["milliseconds"].keys() == report["gpu"]["gloo_milliseconds"].keys()
    held = [trial["milliseconds"]["host held behind a kernel"] for trial in trials[:2]]
    assert held[1] < 25 < held[0]
    assert report["gpu"]["settings"].keys() == {f"PYTORCH_MPI_DEVICE_{n}" for n in ("PATH", "WAIT")}
    assert {"PyTorch", "MPI", "GPU"} <= {each["check"] for each in report["observations"]}


@stand_in.required
@pytest.mark.parametrize("transport", ["ob1", "ucx"])
@pytest.mark.parametrize("wait", cuda_jobs.WAITS)
def test_mpi_never_asks_cuda_about_staged_buffers(tmp_path, transport, wait):
    source = """
        import stand_in
        tensor = torch.ones(1 << 20).cuda()
        dist.init_process_group("mpi")
        before = stand_in.count("pointer_queries")
        dist.all_reduce(tensor)
        dist.recv(tensor, 0) if dist.get_rank() else dist.send(tensor, 1)
        say(tensor.max().item(), stand_in.count("pointer_queries") > before)
    """
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_SHARED_MEMORY=0, OMPI_MCA_pml=transport)
    variables |= {"OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
    variables |= {"UCX_NET_DEVICES": "lo", "LD_LIBRARY_PATH": stand_in.NVML}
    # Without its cache, UCX asks about every buffer, and not only about those that it cannot place.
    variables |= {"UCX_MEMTYPE_CACHE": "n"}
    on_request = {
        "ob1": {"OMPI_MCA_accelerator": "cuda"},
        "ucx": {"UCX_TLS": "sm,self,tcp,cuda_copy"},
    }
    for more in ({}, on_request[transport]):
        outcome = jobs.run_script(tmp_path, source, 2, **variables, **more).succeeded()
        assert outcome.lines == [f"2.0 {bool(more)}"] * 2


def test_the_packages_own_test_puts_only_two_ranks_on_the_gpu():
    recipe = jobs.HERE.parents[1] / "recipes/pytorch-mpi"
    command = ["sh", "-c", 'cd "$0" && bash tests/four_ranks.sh', recipe]
    # Our Open MPI has these by default.
    defaults = {
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_pml_ucx_tls": "any",
    }
    variables = cuda_jobs.variables("host", **defaults, UCX_MODULES="^cuda", UCX_TLS="self,sm")
    # Without its kernels, the stand-in is like a GPU for which PyTorch has no code.
    outcome = jobs.finish(jobs.start(command, **variables | {"PYTHONPATH": jobs.HERE}))
    assert outcome.stdout.splitlines() == [
        *["4 ranks have all-reduced on cpu"] * 3,
        *["2 ranks have all-reduced on cuda"] * 2,
        *["mpiforge: tested on a GPU"] * (not stand_in.is_needed),
    ], outcome.stderr
    assert (outcome.status != 0, "kernels.py" in outcome.stderr) == (stand_in.is_needed,) * 2
