"""A DistributedDataParallel step in which communication counts."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytorch_mpi.bench.timing import Loop, loop_of

_WIDTH, _LAYERS = 2048, 6  # 25.2 million parameters.


def checked_steps(groups: dict[str, dist.ProcessGroup], batch: int) -> dict[str, Loop]:
    """Return a training loop for each group, once it has given the gradients of one process."""
    torch.manual_seed(0)
    layers = [(torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.ReLU()) for _ in range(_LAYERS)]
    model = torch.nn.Sequential(*(module for layer in layers for module in layer))
    batches = torch.randn(dist.get_world_size(), batch, _WIDTH)
    copies = {name: copy.deepcopy(model) for name in groups}
    _backward(model, batches)

    loops = {}
    for name, group in groups.items():
        parallel = DistributedDataParallel(copies[name], process_group=group)
        loops[name] = training_loop(parallel, partial(_backward, batch=batches[dist.get_rank()]))
        warm_up_and_check(name, loops[name], parallel, model)
    return loops


def _backward(model: torch.nn.Module, batch: torch.Tensor) -> None:
    model(batch).square().mean().backward()


def training_loop(
    model: torch.nn.Module,
    backward: Callable[[torch.nn.Module], None],
    finish: Callable[[], object] = lambda: None,
) -> Loop:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        backward(model)
        optimizer.step()

    return loop_of(step, finish)


def warm_up_and_check(
    name: str, loop: Loop, model: torch.nn.Module, reference: torch.nn.Module
) -> None:
    """The first step must give the gradients that `reference` has."""
    loop(1)
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = actual.grad.full_tensor() if hasattr(actual, "full_tensor") else actual.grad
        if not (gradient - expected.grad).norm() <= 1e-3 * expected.grad.norm():
            raise SystemExit(f"{name} gave wrong gradients.")
    loop(1)  # DDP's second step rebuilds the buckets.
