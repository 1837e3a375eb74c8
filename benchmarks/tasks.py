"""One rank of a training run: `tasks.py TASK SEED RESULTS`. It knows nothing of compression."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import names
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

_POINTS = 10


class Task(NamedTuple):
    model: Any
    # Both take the model and the numbers of some examples.
    loss: Callable[[Any, torch.Tensor], torch.Tensor]
    result: Callable[[Any, torch.Tensor], torch.Tensor]
    measure: str
    examples: int
    held_out: int
    batch: int  # On each rank.
    steps: int
    rate: float
    # It gives the share of that rate at a step.
    schedule: Callable[[int], float]


def distilgpt2() -> Task:
    import language_model

    rows, model = language_model.batches(), language_model.load()

    def loss(model: Any, chosen: torch.Tensor) -> torch.Tensor:
        return language_model.loss_of(model, rows[chosen])

    return Task(model, loss, loss, "Held-out loss", len(rows), 64, 1, 200, 5e-5, lambda _: 1)


def resnet18() -> Task:
    import timm
    from sklearn.datasets import load_digits

    digits = load_digits()
    small = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    images = nn.functional.interpolate(small, 32, mode="bilinear").expand(-1, 3, -1, -1)
    labels = torch.tensor(digits.target)

    def loss(model: Any, chosen: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(images[chosen]), labels[chosen])

    def accuracy(model: Any, chosen: torch.Tensor) -> torch.Tensor:
        model.eval()
        right = model(images[chosen]).argmax(1) == labels[chosen]
        model.train()
        return 100 * right.float().mean()

    model = timm.create_model(f"hf-hub:{names.IMAGE_MODEL}", pretrained=True, num_classes=10)
    measure = "Held-out accuracy, in %"
    return Task(model, loss, accuracy, measure, len(labels), 500, 16, 150, 1e-3, _ramps(10, 150))


def transformer() -> Task:
    from transformers import GPT2Config, GPT2LMHeadModel

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    rows = torch.tensor(list(text.encode("ascii", "ignore"))).unfold(0, 64, 64)

    def loss(model: Any, chosen: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(rows[chosen]).logits[:, :-1].mT, rows[chosen][:, 1:])

    sizes = {"vocab_size": 128, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    return Task(model, loss, loss, "Held-out loss", len(rows), 256, 4, 1000, 2e-3, _ramps(50, 1000))


TASKS = {"distilgpt2": distilgpt2, "resnet18": resnet18, "transformer": transformer}


def _ramps(warm_up: int, steps: int) -> Callable[[int], float]:
    return lambda step: min((step + 1) / warm_up, 1 - step / steps)


def _sent_by_all() -> int:
    """Only test hosts have this interface. Its count includes all headers."""
    dist.barrier()
    own = psutil.net_io_counters(pernic=True).get("lan")
    sent = torch.tensor(own.bytes_sent if own else 0)
    dist.all_reduce(sent)
    return int(sent)


def train(task: Task) -> names.Json:
    rank, size = dist.get_rank(), dist.get_world_size()
    shuffled = torch.randperm(task.examples, generator=torch.Generator().manual_seed(0))
    held_out, rest = shuffled[: task.held_out], shuffled[task.held_out :]
    needed = task.steps * size * task.batch
    epochs = [rest[torch.randperm(len(rest))] for _ in range(needed // len(rest) + 1)]
    batches = torch.cat(epochs)[:needed].view(task.steps, size, -1)[:, rank]

    def evaluate() -> float:
        with torch.no_grad():
            own = held_out[rank::size].split(128)
            result = sum(len(part) * task.result(task.model, part) for part in own)
        dist.all_reduce(result)
        return float(result) / len(held_out)

    parallel = nn.parallel.DistributedDataParallel(task.model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(parallel.parameters(), task.rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, task.schedule)
    curve, before = [(0, evaluate())], _sent_by_all()
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        task.loss(parallel, batch).backward()
        nn.utils.clip_grad_norm_(parallel.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % (task.steps // _POINTS) == 0:
            curve.append((step, evaluate()))
    sent = _sent_by_all() - before
    for weight in parallel.parameters():
        first = weight.detach().clone()
        dist.broadcast(first, 0)
        if not torch.equal(first, weight):
            raise SystemExit(f"The weights of rank {rank} differ from those of rank 0.")
    exact = 2 * (size - 1) * task.steps * sum(each.nbytes for each in parallel.parameters())
    return {"measure": task.measure, "curve": curve, "bytes": sent, "exact_bytes": exact}


def main() -> None:
    name, seed, path = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("mpi")
    torch.manual_seed(seed)
    results = train(TASKS[name]())
    if dist.get_rank() == 0:
        path.write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
