"""Trains a model that is sharded over the ranks with FSDP2, computing in bfloat16.

    pytorch-mpi run --hostfile hosts --share runs train_fsdp.py

Each rank keeps its share of the weights, gradients and optimizer state, in float32. Without a GPU,
FSDP2 needs PyTorch 2.8 or later.

It saves every few steps and when it is told to stop, and resumes on any number of ranks. Each rank
writes and reads only its own shards, so the model may be larger than one board's memory.
"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

import checkpoints
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

WIDTH = 64
BATCH_SIZE = 240


def make_blocks() -> Iterator[nn.Module]:
    """One at a time, so that each can be sharded before the next takes memory."""
    torch.manual_seed(0)
    for _ in range(2):
        yield nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
    yield nn.Linear(WIDTH, WIDTH)


def make_batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The task is to reverse a vector. Put your own data here."""
    inputs = torch.randn(BATCH_SIZE, WIDTH, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.flip(1)


def read_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    """It holds this rank's shards."""
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save-every", type=int, default=25, metavar="STEPS")
    parser.add_argument("--output", type=Path, default=Path("runs/fsdp"))
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(checkpoints.local_rank() % torch.cuda.device_count())
    dist.init_process_group("mpi")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    mesh = init_device_mesh(device, (ranks,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    # A rank gathers the whole weights of one block at a time.
    blocks = [fully_shard(block, mesh=mesh, mp_policy=policy) for block in make_blocks()]
    model = fully_shard(nn.Sequential(*blocks), mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    finished_steps, saved = checkpoints.find_newest(options.output, "step-*/.metadata")
    if saved:
        state = read_state(model, optimizer)
        dcp.load(state, checkpoint_id=saved)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    if rank == 0:
        print(f"{ranks} ranks on {device}, starting after step {finished_steps}", flush=True)

    stop = checkpoints.StopRequest()
    for step in range(finished_steps + 1, options.steps + 1):
        inputs, targets = (part[rank::ranks].to(device) for part in make_batch(step))
        # FSDP averages over the ranks, whose shares may differ in size.
        weight = len(inputs) * ranks / BATCH_SIZE
        loss = weight * nn.functional.mse_loss(model(inputs).float(), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean_loss = loss.detach()
        dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
        if rank == 0:
            print(f"step {step}: loss {mean_loss.item():.6f}", flush=True)
        must_stop = stop.has_come()
        if must_stop or step % options.save_every == 0 or step == options.steps:
            previous, saved = saved, options.output / f"step-{step}"
            dcp.save(read_state(model, optimizer), checkpoint_id=saved)
            if previous and checkpoints.local_rank() == 0:
                shutil.rmtree(previous, ignore_errors=True)
        if must_stop:
            if rank == 0:
                print(f"saved after step {step}", flush=True)
            stop.exit()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
