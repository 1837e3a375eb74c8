"""Times each step, and when in it each gradient is ready.

It watches optimizers and their parameters, since on one board a library makes neither a process
group nor a DistributedDataParallel model.
"""

import atexit
import functools
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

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
    # The rank's time in the backend's calls so far.
    in_calls_at_start: float
    in_calls_at_end: float = 0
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
        self._have_stepped: WeakSet[Any] = WeakSet()
        self._is_in_step = self._has_just_stepped = False
        # By the parameter's id. A weak reference to a tensor would forbid swapping it.
        self._hooks: WeakValueDictionary[int, functools.partial[None]] = WeakValueDictionary()
        self._length = 0
        self._samples: dict[int, torch.Tensor] | None = {}
        self._lossless_share, self._codec_rate = 1.0, 0.0
        self._spans: deque[_Span] = deque()
        self._steps: deque[Step] = deque(maxlen=_STEPS_KEPT)
        self._count, self._sent_at, self._backward_pass = 0, 0.0, -1
        atexit.register(agent_link.in_this_process(self._send))

    def before_step(self, _: object) -> None:
        self._is_in_step = self._has_just_stepped = True

    def after_step(self, optimizer: Any) -> None:
        """With several optimizers, a step is over when one of them has its next turn."""
        is_innermost, self._is_in_step = self._is_in_step, False
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if not (is_innermost and parameters):
            return
        if parameters[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return
        self._watch(parameters)
        if optimizer in self._have_stepped:
            self._have_stepped.clear()
            self._next_step(parameters[0].device)
        self._have_stepped.add(optimizer)

    def _watch(self, parameters: list[torch.Tensor]) -> None:
        """At every step, since a program may unfreeze layers as it goes."""
        trained = [
            each
            for each in parameters
            if type(each) is torch.nn.Parameter and each.requires_grad and not each.is_sparse
        ]
        new = [each for each in trained if id(each) not in self._hooks]
        if new and (ddp.models or self._ranks == 1):
            cost_of = costs.of_each(trained)
            self._length += sum(each.numel() for each in new)
            for each in new:
                hook = self._hooks[id(each)] = functools.partial(_note_gradient, cost_of[each])
                each.register_post_accumulate_grad_hook(hook)

    def note_gradient(self, cost: costs.Cost, parameter: torch.Tensor) -> None:
        if parameter.grad is None or parameter.grad.is_sparse:
            return
        if self._samples is not None:
            self._samples[id(parameter)] = costs.take_sample(parameter.grad, self._length)
            return
        passes = self._spans[-1].passes
        if self._has_just_stepped or not passes or id(parameter) in passes[-1].ready:
            self._has_just_stepped = False
            is_exchanged = any(model.require_forward_param_sync for model in ddp.models)
            passes.append(_Pass(is_exchanged, self._time_in_calls()))
        current, device = passes[-1], parameter.device
        current.ready[id(parameter)] = cost, Moment(device)

        def end() -> None:
            current.end, current.in_calls_at_end = Moment(device), self._time_in_calls()

        # Reentrant checkpointing makes one pass of several.
        if self._backward_pass != (number := torch._C._current_graph_task_id()):
            self._backward_pass = number
            backward_pass.at_its_end(end)

    def _time_in_calls(self) -> float:
        usage = self._native.read_usage()
        return float(usage["waiting"] + usage["transferring"])

    def _next_step(self, device: torch.device) -> None:
        """The first two steps warm up, and the second also gives the sample."""
        if self._samples is not None:
            self._lossless_share = costs.lossless_share(list(self._samples.values()))
            self._samples = None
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
        exchanges, tails = [], 0.0
        for each in passes if ddp.models else _without_accumulated(span.passes):
            _, last = next(reversed(each.ready.values()))
            exchanges.append(list(_in_buckets(each, last)))
            tails += (each.end or last) - last if ddp.models else 0
        in_passes = sum(max(0, p.in_calls_at_end - p.in_calls_at_start) for p in span.passes)
        other_calls = max(0, span.usage["waiting"] + span.usage["transferring"] - in_passes)
        is_compressed = any(map(attaching.is_compressed, ddp.models))
        return Step(
            self._rank,
            self._count,
            seconds,
            **span.usage,
            computing=max(0, seconds - tails - other_calls),
            other_calls=other_calls,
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


def _without_accumulated(passes: list[_Pass]) -> Iterator[_Pass]:
    """On more boards, a pass would not travel if later ones add to all its gradients."""
    later: set[int] = set()
    for each in reversed(passes):
        if each.ready.keys() - later:
            yield each
        later.update(each.ready)


def _in_buckets(backward: _Pass, last: Moment) -> Iterator[Bucket]:
    full = _FIRST_BUCKET_BYTES
    held: list[costs.Cost] = []
    size = 0
    for cost, moment in backward.ready.values():
        held.append(cost)
        size += cost.bytes
        if size >= full or moment is last:
            factored = sum(each.factored_bytes for each in held)
            yield Bucket(last - moment, size, factored, sum(c.compressing_seconds for c in held))
            held, size = [], 0
            full = max((model.bucket_bytes_cap for model in ddp.models), default=_BUCKET_BYTES)


_the_meter = functools.cache(Meter)
_has_failed = False


@untraced
def tell(event: str, *arguments: object) -> None:
    """Call that method of the meter. A report is not worth a failed job."""
    global _has_failed
    try:
        if not _has_failed:
            getattr(_the_meter(), event)(*arguments)
    except Exception as error:
        _has_failed = True
        sys.stderr.write(f"pytorch-mpi: warning: --report cannot time the steps: {error}\n")


def _note_gradient(cost: costs.Cost, parameter: torch.Tensor) -> None:
    if not torch.compiler.is_compiling():  # Compiled autograd may allow no break in its graph.
        tell("note_gradient", cost, parameter)
