"""Programs for NCCL train on CUDA tensors, while the GPU lags behind the host."""

import importlib.util
import re

import cuda_jobs
import jobs
import pytest
import stand_in
import test_gradients
import torch
import torch.distributed as dist
from cuda_jobs import LATE, MIB, WAITS, full, holds, in_each_mode, stall
from networks import run_on_hosts
from torch import nn

pytestmark = cuda_jobs.marks


EXACT = 1e-4
# By case of the program: the error that its types allow.
OF_PYTORCH = {
    "ddp": EXACT,
    "fp16_hook": 0.002,
    "bf16_hook": 0.01,
    "power_sgd": 0.001,
    "power_sgd_without_warm_start": 0.001,
    "quantization": 0.02,
    "fsdp2": EXACT,
    "fsdp2_bf16": 0.01,
    "grad_scaler": 0.002,
    "sync_batch_norm": EXACT,
    "pipeline": EXACT,
    "tensor_parallel": EXACT,
}
OF_DEEPSPEED = dict.fromkeys(("zero_1", "zero_2", "zero_3"), EXACT)


def check_training(folder, tolerances, wait, where, **more):
    source = (jobs.HERE / "programs/cuda_training.py").read_text()
    source = f"sys.argv += {list(tolerances)}\n{source}"
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_REPLACES="nccl", PYTORCH_MPI_LOG=1, **LATE)
    if where == "across_hosts":
        outcome = run_on_hosts(folder, source, "12", RATE="1gbit", **variables, **more)
    else:
        outcome = jobs.run_script(folder, source, 2, **variables, **more).succeeded()
    found = re.findall(r"@ (\w+) (\S+) pytorch_mpi._C (\S+)", outcome.stdout)
    assert sorted(case for case, _, _ in found) == sorted([*tolerances] * 2)
    assert where != "across_hosts" or {host for _, host, _ in found} == {"host1", "host2"}
    assert not [each for each in found if not float(each[2]) < tolerances[each[0]]]
    call = re.search(r"rank 1: all_reduce on cuda:0: staged.*", outcome.stderr).group()
    assert ("the stream waits" in call) == (wait == "stream")


each_layout = pytest.mark.parametrize("where", ["across_hosts", "one_machine"])


@each_layout
@pytest.mark.parametrize("wait", WAITS)
def test_pytorchs_tools_give_one_processs_weights(tmp_path, wait, where):
    check_training(tmp_path, OF_PYTORCH, wait, where)


@each_layout
@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is missing")
def test_deepspeed_gives_one_processs_weights(tmp_path, wait, where):
    check_training(tmp_path, OF_DEEPSPEED, wait, where, TRITON_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("wait", WAITS)
def test_training_with_expandable_segments(tmp_path, wait):
    cases = {case: OF_PYTORCH[case] for case in ("ddp", "fsdp2", "pipeline")}
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    check_training(tmp_path, cases, wait, "one_machine", **allocator, STAND_IN_SEED=2)


@in_each_mode(3, **LATE, **test_gradients.COMPRESSED)
def test_compressed_gradients_are_those_of_the_cpu_also_after_an_overflow(wait):
    steps = [test_gradients.noise(step) for step in range(5)]
    steps[1][0][0, 0] = torch.inf if dist.get_rank() == 1 else 0

    def trained(device):
        model = test_gradients.Given().to(device)
        wrapped = test_gradients.parallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=2)
        for gradients in [[each.to(device) for each in step] for step in steps]:
            optimizer.zero_grad()
            scaler.scale(wrapped(*gradients)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 1024
        assert test_gradients.is_low_rank(model.weights[0].grad.cpu())
        return [each.detach().cpu() for each in model.parameters()]

    actual, expected = trained("cuda"), trained("cpu")
    test_gradients.assert_same_on_all_ranks(actual)
    # A real GPU sums in another order, so that some 4-bit values round the other way.
    allowed = 1e-6 if stand_in.is_loaded else 0.3
    assert max(map(test_gradients.error, actual, expected)) < allowed


@pytest.mark.parametrize("wait", WAITS)
def test_the_report_times_a_step_as_the_gpu_sees_it(tmp_path, wait):
    source = """
        from cuda_jobs import stall
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).cuda())
        optimizer, inputs = torch.optim.SGD(model.parameters(), 0.1), torch.ones(4, 256).cuda()
        for _ in range(8):
            stall(0.2)
            model(inputs).sum().backward()
            optimizer.step()
        torch.cuda.synchronize()
    """
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_REPLACES="nccl")
    step = jobs.report_of(tmp_path, source, 2, **variables)[0]["step"]
    assert step["seconds"] > 0.19
    assert step["predictions"][0]["exact_seconds"] > 0.19


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(full(MIB, 1))

    def forward(self, inputs):
        return inputs * self.weight


def parallel(model, tool):
    if tool == "DDP":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    from torch.distributed.fsdp import fully_shard

    for module in (*model, model):
        fully_shard(module)
    return model


@in_each_mode(2)
@pytest.mark.parametrize("tool", ["DDP", "FSDP2"])
def test_the_host_queues_a_whole_step_ahead_only_if_streams_wait(wait, tool):
    model, inputs = nn.Sequential(Scale(), Scale(), Scale()), full(MIB, dist.get_rank() + 1)
    wrapped = parallel(model, tool)
    # The first steps load kernels, allocate memory and agree on DDP's buckets.
    for seconds in (0, 0, 0, 1):
        model.zero_grad()
        dist.barrier()
        stall(seconds)
        behind_kernel = torch.cuda.current_stream().record_event()
        wrapped(inputs).sum().backward()
    assert behind_kernel.query() == (wait == "host")
    for weight in model.parameters():
        assert holds(weight.grad.to_local() if tool == "FSDP2" else weight.grad, 1.5)
