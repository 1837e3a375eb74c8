"""Chooses how a model is divided among ranks. docs/reference/serving.md explains the estimates."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytorch_mpi.errors import CommandError, InputError
from pytorch_mpi.serving.model import Model

# The request by whose time splits are compared.
_PROMPT_TOKENS, _ANSWER_TOKENS = 500, 250
# What a collective costs a rank besides the wire, in seconds.
_CALL_SECONDS = 150e-6
# A pipeline's stages can work on different requests at once, so another split must gain this much.
_LEAST_GAIN = 1.25


class Rank(NamedTuple):
    host: str
    # The bytes that its weights and its cache of keys and values may take.
    room: float
    # How many bytes a second its processor reads from memory, which bounds decoding.
    bandwidth: float
    # What each layer takes more without a CUDA graph, which tensor parallelism rules out.
    launching: float = 0


class Links(NamedTuple):
    """In bytes a second, and in seconds from one rank to another."""

    rate: float
    delay: float


class Wishes(NamedTuple):
    """The user's. None leaves each to us."""

    tensor: int | None = None
    stages: int | None = None
    layers: Sequence[int] | None = None


@dataclass(frozen=True)
class Split:
    """A pipeline, each of whose stages has `tensor` ranks in a row and so many `layers`."""

    tensor: int
    layers: Sequence[int]

    @property
    def name(self) -> str:
        tensor = f"tensor parallelism over {self.tensor} ranks"
        if len(self.layers) == 1:
            return tensor if self.tensor > 1 else "one rank"
        return f"a pipeline of {len(self.layers)} stages" + f" with {tensor}" * (self.tensor > 1)

    def layers_of(self, rank: int) -> int:
        return self.layers[rank // self.tensor]

    def weights_of(self, rank: int, model: Model) -> float:
        besides = model.bytes_beside_layers(rank // self.tensor, len(self.layers))
        return (self.layers_of(rank) * model.layer_bytes + besides) / self.tensor


def choose(model: Model, ranks: Sequence[Rank], links: Links, wishes: Wishes) -> tuple[Split, str]:
    """Return the best split that fits, and the reason for it."""
    sizes = _tensor_sizes(model, len(ranks), wishes)
    splits = [Split(n, wishes.layers or _share_layers(model, ranks, n)) for n in sizes]
    seconds = {each.tensor: estimate_seconds(each, model, ranks, links) for each in splits}
    splits.sort(key=lambda each: seconds[each.tensor] * (_LEAST_GAIN if each.tensor > 1 else 1))
    shortfalls = [_worst_shortfall(each, model, ranks) for each in splits]
    fitting = [each for each, (lack, _) in zip(splits, shortfalls, strict=True) if lack <= 0]
    if not fitting:
        raise _too_large(model, ranks, *min(shortfalls))
    best = fitting[0]
    if any(wishes):
        return best, "you have asked for it"
    if len(ranks) == 1:
        return best, "the job has no other"
    if best is not splits[0]:
        return best, f"{splits[0].name} would not fit into {ranks[shortfalls[0][1]].host}'s memory"
    if len(splits) == 1:
        is_pipeline = best.tensor == 1
        obstacle = model.obstacle_to(len(ranks)) if is_pipeline else None
        return best, obstacle or f"it has only {model.layers} layers"
    times = [seconds[each.tensor] / _ANSWER_TOKENS for each in splits[:2]]
    aside = ", which gains too little to give up a pipeline's overlap" * (times[1] < times[0])
    return best, (
        f"on links of {links.rate * 8e-6:,.0f} Mbit/s with {1e3 * links.delay:.2f} ms of delay, a "
        f"token should take {1e3 * times[0]:,.0f} ms, and {1e3 * times[1]:,.0f} ms with "
        f"{splits[1].name}{aside}"
    )


def estimate_seconds(split: Split, model: Model, ranks: Sequence[Rank], links: Links) -> float:
    """For one request, without the prompt's arithmetic."""
    tensor, stages = split.tensor, len(split.layers)
    slowest = [min(rank.bandwidth for rank in stage) for stage in _by_stage(ranks, tensor)]
    read = [layers * model.layer_bytes * model.share_read for layers in split.layers]
    read[-1] += model.table_bytes
    reading = sum(size / rate for size, rate in zip(read, slowest, strict=True)) / tensor
    step = links.delay + _CALL_SECONDS

    def on_the_links(tokens: int) -> float:
        wire = tokens * model.width * model.number_bytes / links.rate
        # A stage sends its output and its residual.
        seconds = (stages - 1) * (step + 2 * wire)
        if tensor > 1:
            # In one step among all, or as a reduce-scatter and an all-gather.
            all_reduce = min(step + (tensor - 1) * wire, 2 * (step + (1 - 1 / tensor) * wire))
            logits = (1 - 1 / tensor) * model.vocabulary * model.number_bytes / links.rate
            seconds += (2 * model.layers + 1) * all_reduce + step + logits
            seconds += model.layers * max(rank.launching for rank in ranks)
        return seconds

    return on_the_links(_PROMPT_TOKENS) + _ANSWER_TOKENS * (reading + on_the_links(1))


def _tensor_sizes(model: Model, ranks: int, wishes: Wishes) -> list[int]:
    stages = wishes.stages or (len(wishes.layers) if wishes.layers else None)
    if wishes.layers and (len(wishes.layers), sum(wishes.layers)) != (stages, model.layers):
        raise InputError(
            f"VLLM_PP_LAYER_PARTITION does not share {model.layers} layers among {stages} stages",
            "Give one number for each stage, with that sum, or unset it.",
        )
    sizes = [
        size
        for size in range(1, ranks + 1)
        if ranks % size == 0 and wishes.tensor in (None, size) and stages in (None, ranks // size)
    ]
    if not sizes:
        asked = (wishes.tensor or 1) * (stages or 1)
        raise InputError(
            f"the split that you have asked for does not divide the job's {ranks} ranks",
            f"Use {asked} of them with `-n {asked}`, or leave the split to `serve`.",
        )

    def obstacle(size: int) -> str | None:
        is_short = ranks // size > model.layers
        return f"it has only {model.layers} layers" if is_short else model.obstacle_to(size)

    if all(map(obstacle, sizes)):
        raise InputError(
            f"the model cannot be split that way, since {obstacle(sizes[-1])}",
            "Choose another split, or another number of ranks with -n.",
        )
    return [size for size in sizes if not obstacle(size)]


def _share_layers(model: Model, ranks: Sequence[Rank], tensor: int) -> list[int]:
    """Each further layer goes to the stage that then has the most room for each of its own."""
    stages = _by_stage(ranks, tensor)
    rooms = [
        tensor * min(rank.room for rank in stage) - model.bytes_beside_layers(index, len(stages))
        for index, stage in enumerate(stages)
    ]
    layers = [1] * len(stages)
    offers = sorted((-room / 2, index) for index, room in enumerate(rooms))
    for _ in range(model.layers - len(stages)):
        index = offers[0][1]
        layers[index] += 1
        heapq.heapreplace(offers, (-rooms[index] / (layers[index] + 1), index))
    return layers


def _by_stage(ranks: Sequence[Rank], tensor: int) -> list[Sequence[Rank]]:
    return [ranks[first : first + tensor] for first in range(0, len(ranks), tensor)]


def _worst_shortfall(split: Split, model: Model, ranks: Sequence[Rank]) -> tuple[float, int]:
    """Also return the rank that has it."""
    return max((split.weights_of(n, model) - rank.room, n) for n, rank in enumerate(ranks))


def _too_large(model: Model, ranks: Sequence[Rank], lack: float, worst: int) -> CommandError:
    rooms = ", ".join(f"{rank.host} {max(0, rank.room) / 1e9:,.1f} GB" for rank in ranks)
    return CommandError(
        f"the model does not fit: its weights take {model.bytes / 1e9:,.1f} GB, and "
        f"{ranks[worst].host} lacks {max(lack, 1e8) / 1e9:,.1f} GB for its part. Beside vLLM "
        f"itself, there is room for {rooms}",
        "End other programs, add hosts, or take a smaller or a quantized model.",
    )
