"""Times each step, and when in it each gradient is ready.

It watches optimizers and their parameters, since on one board a library makes neither a process
group nor a DistributedDataParallel model.
"""

import atexit
import functools
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from pytorch_mpi.cluster.records import Bucket, Step
from pytorch_mpi.torch import agent_link, backward_pass, extension
from pytorch_mpi.torch.gradients import attaching
from pytorch_mpi.torch.patches import ddp
from pytorch_mpi.torch.patches.patching import untraced
from pytorch_mpi.torch.steps import costs
from pytorch_mpi.torch.steps.clock import Moment

_STEPS_KEPT = 200
# DistributedDataParallel's defaults.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20
_COUNTERS = ("waiting", "transferring", "bytes", "compressed_bytes")


@dataclass
class _Pass:
    """A backward pass."""

    is_exchanged: bool
    # By the parameter's id, in the order in which they came.
    ready: dict[int, tuple[costs.Cost, Moment]] = field(default_factory=dict)
    end: Moment | None = None


@dataclass
class _Span:
    """A step, while its moments may be yet to come."""

    start: Moment
    usage: dict[str, Any]
    passes: list[_Pass] = field(default_factory=list)
    end: Moment | None = None


class Meter:
    def __init__(self) -> None:
        self._rank, self._ranks = agent_link.rank_and_size()
        self._native = extension.load()
        self._optimizers: WeakSet[Any] = WeakSet()
        self._have_stepped: set[int] = set()
        self._costs: Any = WeakTensorKeyDictionary()
        self._length = 0
        self._samples: list[torch.Tensor] | None = []
        self._lossless_share, self._codec_rate = 1.0, 0.0
        self._spans: deque[_Span] = deque()
        self._steps: deque[Step] = deque(maxlen=_STEPS_KEPT)
        self._count, self._sent_at, self._backward_pass = 0, 0.0, -1
        atexit.register(agent_link.in_this_process(self._send))

    def after_step(self, optimizer: Any) -> None:
        """With several optimizers, a step is over when one of them has its next turn."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if not parameters or (parameters[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._watch(parameters)
        elif id(optimizer) in self._have_stepped:
            self._have_stepped.clear()
            self._next_step(parameters[0].device)
        self._have_stepped.add(id(optimizer))

    def _watch(self, parameters: list[torch.Tensor]) -> None:
        trained = [
            each
            for each in parameters
            if type(each) is torch.nn.Parameter and each.requires_grad and each not in self._costs
        ]
        if ddp.models or self._ranks == 1:
            self._costs.update(costs.of_each(trained))
            self._length += sum(each.numel() for each in trained)
            for each in trained:
                each.register_post_accumulate_grad_hook(_note_gradient)

    def note_gradient(self, parameter: torch.Tensor) -> None:
        if parameter not in self._costs or parameter.grad is None or parameter.grad.is_sparse:
            return
        if self._samples is not None:
            self._samples.append(costs.take_sample(parameter.grad, self._length))
            return
        passes = self._spans[-1].passes
        if not passes or id(parameter) in passes[-1].ready:
            passes.append(_Pass(any(model.require_forward_param_sync for model in ddp.models)))
        current, device = passes[-1], parameter.device
        current.ready[id(parameter)] = self._costs[parameter], Moment(device)
        # Reentrant checkpointing makes one pass of several.
        if self._backward_pass != (number := torch._C._current_graph_task_id()):
            self._backward_pass = number
            backward_pass.at_its_end(lambda: setattr(current, "end", Moment(device)))

    def _next_step(self, device: torch.device) -> None:
        """The first two steps warm up, and the second also gives the sample."""
        if self._samples is not None:
            self._lossless_share, self._samples = costs.lossless_share(self._samples), None
            self._codec_rate = self._native.measure_codec_speed()
        now, usage = Moment(device), self._native.read_usage()
        if self._spans:
            span = self._spans[-1]
            span.end, span.usage = now, {name: usage[name] - span.usage[name] for name in _COUNTERS}
        self._spans.append(_Span(now, usage))
        self._collect()
        if time.monotonic() > self._sent_at + agent_link.REPORT_EVERY_SECONDS:
            self._send()

    def _collect(self) -> None:
        while (end := self._spans[0].end) and end.has_come():
            span = self._spans.popleft()
            self._count += 1
            self._steps.append(self._measure(span, end - span.start))

    def _measure(self, span: _Span, seconds: float) -> Step:
        passes = [each for each in span.passes if each.is_exchanged]
        if not ddp.models:
            passes = span.passes[-1:]  # On more boards, accumulated gradients would travel once.
        exchanges, computing = [], seconds
        for each in passes:
            _, last = next(reversed(each.ready.values()))
            exchanges.append(list(_in_buckets(each, last)))
            computing -= (each.end or last) - last
        is_compressed = any(map(attaching.is_compressed, ddp.models))
        return Step(
            self._rank,
            self._count,
            seconds,
            **span.usage,
            computing=computing,
            exchanges=exchanges,
            is_compressed=is_compressed,
            lossless_share=self._lossless_share,
            codec_rate=self._codec_rate,
        )

    def _send(self) -> None:
        """The median leaves out steps that also evaluate or save."""
        if self._steps:
            ordered = sorted(self._steps, key=lambda each: each.seconds)
            agent_link.send(replace(ordered[(len(ordered) - 1) // 2], count=self._count))
            self._sent_at = time.monotonic()


def _in_buckets(backward: _Pass, last: Moment) -> Iterator[Bucket]:
    full = _FIRST_BUCKET_BYTES
    held: list[costs.Cost] = []
    size = 0
    for cost, moment in backward.ready.values():
        held.append(cost)
        size += cost.bytes
        if size >= full or moment is last:
            compressed = sum(each.compressed_bytes for each in held)
            yield Bucket(last - moment, size, compressed, sum(c.compressing_seconds for c in held))
            held, size = [], 0
            full = max((model.bucket_bytes_cap for model in ddp.models), default=_BUCKET_BYTES)


@functools.cache
def the_meter() -> Meter:
    return Meter()


@untraced
def _note_gradient(parameter: torch.Tensor) -> None:
    the_meter().note_gradient(parameter)
