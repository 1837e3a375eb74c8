"""Times a training step of a small transformer on a GPU, with DDP and with FSDP2, beside Gloo.

Usage: pytorch-mpi run --hostfile HOSTS benchmarks/gpu_step.py [SEQUENCES TOKENS]
"""

import copy
import statistics
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from training import training_loop, warm_up_and_check

from pytorch_mpi import settings
from pytorch_mpi.bench.timing import time_interleaved
from pytorch_mpi.torch import cuda_startup

WIDTH, HEADS, LAYERS = 512, 8, 8  # 25.2 million parameters.
SEQUENCES, TOKENS = map(int, sys.argv[1:] or (32, 512))
SAMPLES, SECONDS_PER_SAMPLE = 5, 0.3


def backward(model: nn.Module, batch: torch.Tensor) -> None:
    (model(batch) - batch.roll(1, 1)).square().mean().backward()


def sharded(model: nn.Sequential) -> nn.Module:
    for module in (*model, model):
        fully_shard(module)
    return model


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
    on_own_batch = partial(backward, batch=batches[dist.get_rank()])
    loop_for = partial(training_loop, backward=on_own_batch, finish=torch.cuda.synchronize)
    loops = {name: loop_for(each) for name, each in models.items()}
    for name, loop in loops.items():
        warm_up_and_check(name, loop, models[name], model)
    loops["no communication"] = loop_for(model)

    times = time_interleaved(loops, SAMPLES, SECONDS_PER_SAMPLE)
    for name, samples in times.items() if dist.get_rank() == 0 else ():
        low, median, high = (1000 * pick(samples) for pick in (min, statistics.median, max))
        print(f"{settings.read().device_wait}, {name}: {median:.0f} ms ({low:.0f} to {high:.0f})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
