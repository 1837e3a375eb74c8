"""A model of a board that trains: it sleeps for a GPU's time, and has real gradients to send.

With its defaults it stands for an Orin Nano that takes 0.5 s for 4,096 tokens of distilgpt2. It
has a seventeenth of that model's weights, and so needs a seventeenth of a gigabit.
"""

import argparse
import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from pytorch_mpi.bench import timing

WAYS = ("exact", "compressed", "int8", "gloo", "powersgd", "lora", "accumulated", "fsdp2")
_ROWS, _ACCUMULATED, _ADAPTER_RANK, _WARM_UP = 8, 8, 8, 3
_MICROBATCHES, _STEPS_IN_SAMPLE = 8, 2
# For a pipeline: 4,096 tokens of 768 values in bfloat16, and a seventeenth of that.
_BOUNDARY_FLOATS = 4096 * 768 // 2 // 17


def _pause(values: torch.Tensor, seconds: float) -> torch.Tensor:
    """A third of the time goes before the backward pass, and the rest within it."""
    time.sleep(seconds / 3)
    values.register_hook(lambda _: time.sleep(2 * seconds / 3))
    return values


def make_model(options: argparse.Namespace, has_adapter: bool = False) -> Any:
    torch.manual_seed(0)
    widths = itertools.islice(itertools.cycle((1, 4)), options.layers + 1)
    layers = []
    for inputs, outputs in itertools.pairwise(options.width * each for each in widths):
        adapter = (nn.Linear(inputs, _ADAPTER_RANK), nn.Linear(_ADAPTER_RANK, outputs))
        layer = nn.Sequential(*adapter) if has_adapter else nn.Linear(inputs, outputs)
        layer.register_forward_hook(lambda *call: _pause(call[2], options.seconds / options.layers))
        layers.append(layer)
    return nn.Sequential(*layers)


def _wrap(model: Any, way: str) -> Any:
    if way == "fsdp2":
        for module in (*model, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        return model
    os.environ["PYTORCH_MPI_COMPRESSION"] = "int8" if way == "int8" else "auto"
    group = dist.new_group(backend="gloo" if way == "gloo" else "mpi")
    parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
    if way == "powersgd":
        state = power.PowerSGDState(group, matrix_approximation_rank=16, start_powerSGD_iter=2)
        parallel.register_comm_hook(state, power.powerSGD_hook)
    return parallel


def make_step(options: argparse.Namespace, way: str) -> Callable[[], None]:
    model = make_model(options, has_adapter=way == "lora")
    if dist.is_initialized():
        model = _wrap(model, way)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(int(os.environ.get("RANK", "0")))
    batches = _ACCUMULATED if way == "accumulated" else 1

    def step() -> None:
        optimizer.zero_grad()
        for later in reversed(range(batches)):
            with model.no_sync() if later and dist.is_initialized() else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=options.autocast):
                    outputs = model(torch.randn(_ROWS, options.width, generator=data))
                outputs.float().square().mean().backward()
        optimizer.step()

    return step


def make_pipeline_step(options: argparse.Namespace) -> Callable[[], None]:
    """A step has a batch for each board, as the other ways' steps do."""
    rank, size = dist.get_rank(), dist.get_world_size()
    length = _BOUNDARY_FLOATS * size // _MICROBATCHES
    part = nn.PReLU()
    part.register_forward_hook(lambda *call: _pause(call[2], options.seconds / _MICROBATCHES))
    stage = PipelineStage(part, rank, size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, _MICROBATCHES, nn.functional.mse_loss)
    batch = torch.randn(_MICROBATCHES, length)
    return lambda: schedule.step(*[batch][rank:], target=batch if rank == size - 1 else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=(*WAYS, "pipeline"), default=["exact"])
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--autocast", action="store_true")
    parser.add_argument("--slowest", type=float, default=1, help="rank 0 takes so much longer")
    parser.add_argument("--samples", type=int, default=7)
    parser.add_argument("--results", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) > 1:
        dist.init_process_group("mpi")
        options.seconds *= options.slowest if dist.get_rank() == 0 else 1
    loops, chosen = {}, os.environ.get("PYTORCH_MPI_GRADIENTS", "exact")
    for way in options.ways:
        os.environ["PYTORCH_MPI_GRADIENTS"] = "compressed" if way == "compressed" else chosen
        step = make_pipeline_step(options) if way == "pipeline" else make_step(options, way)
        loops[way] = timing.loop_of(step)
        loops[way](_WARM_UP)
    seconds: dict[str, list[float]] = {way: [] for way in loops}
    for _ in range(options.samples):
        for way, loop in loops.items():
            if dist.is_initialized():
                dist.barrier()
            start = time.perf_counter()
            loop(_STEPS_IN_SAMPLE)
            taken = torch.tensor(time.perf_counter() - start)
            if dist.is_initialized():
                dist.all_reduce(taken, dist.ReduceOp.MAX)
            batches = _STEPS_IN_SAMPLE * (_ACCUMULATED if way == "accumulated" else 1)
            seconds[way].append(float(taken) / batches)
    if options.results and os.environ.get("RANK", "0") == "0":
        options.results.write_text(json.dumps(seconds))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
