"""Training on two GPUs, as people write it for NCCL. Usage: CASE...

For each case, a rank prints how far its weights are from those of one process on the CPU, as a
share of how far those have moved.
"""

import functools
import os
import socket
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS, ROWS, WIDTH = 4, 16, 64


def make_model(*middle):
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, 512), *middle, nn.Tanh(), nn.Linear(512, WIDTH)
    return nn.Sequential(*layers)


def sgd(parameters):
    # Adam would hide gradients that are summed where they should be averaged.
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


def batches(device, rows=slice(None)):
    """All are copied at once, since a blocking copy would let the GPU catch up at each step."""
    generator = torch.Generator().manual_seed(1)
    return torch.randn(STEPS, ROWS, WIDTH, generator=generator)[:, rows].to(device)


def own_batches():
    return batches("cuda", slice(dist.get_rank(), None, 2))


def train(model, data):
    optimizer = sgd(model.parameters())
    for batch in data:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    return model


def state(model):
    whole = (getattr(each, "full_tensor", each.detach)() for each in model.state_dict().values())
    return torch.cat([each.flatten().cpu() for each in whole if each.is_floating_point()])


def error(trained, make=make_model, data=None, part=lambda model: model):
    expected = state(part(train(make(), batches("cpu") if data is None else data)))
    return ((state(trained) - expected).norm() / (expected - state(part(make()))).norm()).item()


def ddp(hook=None, hook_state=None):
    model = DistributedDataParallel(make_model().cuda(), device_ids=[0], bucket_cap_mb=0.1)
    if hook:
        model.register_comm_hook(hook_state, hook)
    return error(train(model, own_batches()))


def ddp_with(hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    return ddp(getattr(default_hooks, hook))


def power_sgd(warm_start=True):
    """A batch's gradient has no higher rank than the batch has rows, so nothing is lost."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    options = {"min_compression_rate": 1, "warm_start": warm_start, "use_error_feedback": False}
    hook_state = power.PowerSGDState(None, ROWS, start_powerSGD_iter=2, **options)
    found = ddp(power.powerSGD_hook, hook_state)
    assert hook_state.compression_stats()[0] > 2
    return found


def quantization():
    from torch.distributed.algorithms.ddp_comm_hooks import quantization_hooks

    return ddp(quantization_hooks.quantization_pertensor_hook)


def fsdp2(mixed=False):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = make_model()
    policy = MixedPrecisionPolicy(torch.bfloat16 if mixed else None, torch.float32, torch.float32)
    for module in (model[0], model[2], model):
        fully_shard(module, mp_policy=policy)
    return error(train(model, own_batches()))


def grad_scaler():
    """One rank overflows in the second step, so both must skip that."""
    model = DistributedDataParallel(make_model().cuda())
    optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler(init_scale=1024)
    for step, batch in enumerate(own_batches()):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = nn.functional.mse_loss(model(batch), batch)
        scaler.scale(loss * (1e9 if step == dist.get_rank() == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    return error(model, data=batches("cpu")[[0, 2, 3]])


def sync_batch_norm():
    def make():
        return make_model(nn.BatchNorm1d(512))

    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(make()).cuda())
    return error(train(model, own_batches()), make)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def part(model):
        return model[2:] if dist.get_rank() else model[:2]

    own, rank = part(make_model()).cuda(), dist.get_rank()
    stage = PipelineStage(own, rank, 2, torch.device("cuda:0"))
    share = 1 / 4 if torch.__version__ < "2.7" else 1  # Later ones average the microbatches.
    schedule = Schedule1F1B(stage, 4, lambda *pair: share * nn.functional.mse_loss(*pair))
    optimizer = sgd(own.parameters())
    for batch in batches("cuda"):
        optimizer.zero_grad()
        schedule.step(target=batch) if rank else schedule.step(batch)
        optimizer.step()
    return error(own, part=part)


def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(make_model(), dist.init_device_mesh("cuda", (2,)), plan)
    return error(train(model, batches("cuda")))


def zero(stage):
    import deepspeed

    model = make_model()
    buckets = {"reduce_bucket_size": 40_000, "allgather_bucket_size": 40_000, "overlap_comm": True}
    config = {
        "train_batch_size": ROWS,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model.parameters()), config=config)
    assert (engine.device.type, engine.zero_optimization_stage()) == ("cuda", stage)
    for batch in own_batches():
        engine.backward(nn.functional.mse_loss(engine(batch), batch))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return error(model)


CASES = {
    "ddp": ddp,
    "fp16_hook": functools.partial(ddp_with, "fp16_compress_hook"),
    "bf16_hook": functools.partial(ddp_with, "bf16_compress_hook"),
    "power_sgd": power_sgd,
    "power_sgd_without_warm_start": functools.partial(power_sgd, warm_start=False),
    "quantization": quantization,
    "fsdp2": fsdp2,
    "fsdp2_bf16": functools.partial(fsdp2, mixed=True),
    "grad_scaler": grad_scaler,
    "sync_batch_norm": sync_batch_norm,
    "pipeline": pipeline,
    "tensor_parallel": tensor_parallel,
    **{f"zero_{stage}": functools.partial(zero, stage) for stage in (1, 2, 3)},
}

torch.cuda.set_device(0)
dist.init_process_group("nccl")
# Also where one GPU plays both.
os.environ.update(LOCAL_RANK="0", OMPI_COMM_WORLD_LOCAL_RANK="0")
carrier = type(dist.group.WORLD._get_backend(torch.device("cuda"))).__module__
for name in sys.argv[1:]:
    os.write(1, f"\n@ {name} {socket.gethostname()} {carrier} {CASES[name]()}\n".encode())
dist.destroy_process_group()
