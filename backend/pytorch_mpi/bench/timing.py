"""Times calls that all ranks make together."""

import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

# Makes a call this many times, and returns when all have finished.
Loop = Callable[[int], object]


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
    loops: Mapping[str, Loop], samples: int, seconds: float
) -> dict[str, list[float]]:
    """Return each loop's seconds per call, in samples that last about `seconds`.

    Interleaving spreads a passing load over all loops alike. The order reverses each time, since a
    loop inherits the caches of the one before it.
    """
    counts = {name: _calls_that_fill(seconds, loop) for name, loop in loops.items()}
    times: dict[str, list[float]] = {name: [] for name in loops}
    order = list(loops)
    for _ in range(samples):
        for name in order:
            times[name].append(_time(loops[name], counts[name]) / counts[name])
        order.reverse()
    return times


def _calls_that_fill(seconds: float, loop: Loop) -> int:
    count = 1
    while (taken := _time(loop, count)) < seconds / 4:
        count *= 4
    return max(1, round(count * seconds / taken))


def _time(loop: Loop, count: int) -> float:
    """Return the slowest rank's seconds, so that all ranks go on with the same number."""
    dist.barrier()
    started = time.perf_counter()
    loop(count)
    return max_over_ranks(time.perf_counter() - started)
