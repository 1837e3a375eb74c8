"""Times a training step of a small transformer on a GPU, with DDP and with FSDP2, beside Gloo.

Usage: pytorch-mpi run --hostfile HOSTS benchmarks/gpu_step.py
"""

import copy
import statistics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from pytorch_mpi import cuda_startup, settings
from pytorch_mpi.bench.timing import Loop, loop_of, time_interleaved

WIDTH, HEADS, LAYERS = 512, 8, 8  # 25.2 million parameters.
SEQUENCES, TOKENS = 32, 512
SAMPLES, SECONDS_PER_SAMPLE = 5, 0.3


def backward(model: nn.Module, batch: torch.Tensor) -> None:
    (model(batch) - batch.roll(1, 1)).square().mean().backward()


def training_loop(model: nn.Module, batch: torch.Tensor) -> Loop:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        backward(model, batch)
        optimizer.step()

    return loop_of(step, torch.cuda.synchronize)


def sharded(model: nn.Sequential) -> nn.Module:
    for module in (*model, model):
        fully_shard(module)
    return model


def require_same_gradients(name: str, model: nn.Module, reference: nn.Module) -> None:
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = getattr(actual.grad, "full_tensor", lambda: actual.grad)()  # noqa: B023
        if not (gradient - expected.grad).norm() <= 1e-3 * expected.grad.norm():
            raise SystemExit(f"{name} gave wrong gradients.")


def main() -> None:
    torch.cuda.set_device(cuda_startup.local_gpu())
    dist.init_process_group("mpi")
    torch.manual_seed(0)
    shape = (WIDTH, HEADS, 4 * WIDTH)
    layers = (
        nn.TransformerEncoderLayer(*shape, 0, "gelu", batch_first=True) for _ in range(LAYERS)
    )
    model = nn.Sequential(*layers).cuda()
    batches = torch.randn(dist.get_world_size(), SEQUENCES, TOKENS, WIDTH).cuda()
    ddp, gloo = nn.parallel.DistributedDataParallel, dist.new_group(backend="gloo")
    models = {
        "DDP": ddp(copy.deepcopy(model)),
        "DDP on Gloo": ddp(copy.deepcopy(model), process_group=gloo),
        "FSDP2": sharded(copy.deepcopy(model)),
    }
    backward(model, batches.flatten(0, 1))
    own = batches[dist.get_rank()]
    loops = {name: training_loop(each, own) for name, each in models.items()}
    for name, loop in loops.items():
        loop(1)
        require_same_gradients(name, models[name], model)
        loop(1)  # DDP's second step rebuilds the buckets.
    loops["no communication"] = training_loop(model, own)

    times = time_interleaved(loops, SAMPLES, SECONDS_PER_SAMPLE)
    for name, samples in times.items() if dist.get_rank() == 0 else ():
        low, median, high = (1000 * pick(samples) for pick in (min, statistics.median, max))
        print(f"{settings.read().device_wait}, {name}: {median:.0f} ms ({low:.0f} to {high:.0f})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
