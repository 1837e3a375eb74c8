"""Times calls that all ranks make together."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

# Makes a call this many times, and returns when all have finished.
Loop = Callable[[int], object]


class Refill(NamedTuple):
    """Restores the input before each sample, which may then have up to so many calls."""

    restore: Callable[[], object]
    most_calls: float = math.inf


_NO_REFILL = Refill(lambda: None)


def loop_of(call: Callable[[], object], finish: Callable[[], object] = lambda: None) -> Loop:
    def loop(count: int) -> None:
        for _ in range(count):
            call()
        finish()

    return loop


def max_over_ranks(value: float) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return float(tensor)


def time_interleaved(
    loops: Mapping[str, Loop], samples: int, seconds: float, refill: Refill = _NO_REFILL
) -> dict[str, list[float]]:
    """Return each loop's seconds per call, in samples that last about `seconds`.

    Interleaving spreads a passing load over all loops alike. The order reverses each time, since a
    loop inherits the caches of the one before it.
    """
    counts = {name: _calls_that_fill(seconds, loop, refill) for name, loop in loops.items()}
    times: dict[str, list[float]] = {name: [] for name in loops}
    order = list(loops)
    for _ in range(samples):
        for name in order:
            times[name].append(_time(loops[name], counts[name], refill) / counts[name])
        order.reverse()
    return times


def _calls_that_fill(seconds: float, loop: Loop, refill: Refill) -> int:
    count = 1
    while (taken := _time(loop, count, refill)) < seconds / 4 and count < refill.most_calls:
        count *= 4
    return max(1, round(min(count * seconds / taken, refill.most_calls)))


def _time(loop: Loop, count: int, refill: Refill) -> float:
    """Return the slowest rank's seconds, so that all ranks go on with the same number."""
    refill.restore()
    dist.barrier()
    started = time.perf_counter()
    loop(count)
    return max_over_ranks(time.perf_counter() - started)
