"""Times a small all-reduce and a DDP step, with and without the flight recorder and the report.

Usage: pytorch-mpi run -n 2 benchmarks/recording.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from pytorch_mpi.torch import extension

TURNS = 60
# Entries of the flight recorder, and whether time and bytes are counted.
SETTINGS = {"off": (0, False), "recorder": (2000, False), "recorder and report": (2000, True)}


def compare(name: str, work: Callable[[], object], repeats: int) -> None:
    """The settings take turns in one job, since the machine's speed drifts."""
    native = extension.load()
    samples: dict[str, list[float]] = {setting: [] for setting in SETTINGS}
    for turn in range(TURNS):
        for setting in sorted(SETTINGS, reverse=turn % 2 == 1):
            entries, is_counted = SETTINGS[setting]
            native.set_flight_recorder_capacity(entries)
            native.count_usage(is_counted)
            dist.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            samples[setting].append((time.perf_counter() - start) / repeats)
    for setting, times in samples.items() if dist.get_rank() == 0 else ():
        ratios = (each / off for each, off in zip(times, samples["off"], strict=True))
        low, median, high = (ratio - 1 for ratio in statistics.quantiles(ratios))
        cost = f"{median:+.1%} ({low:+.1%} to {high:+.1%})"
        print(f"{name}, {setting}: {1e6 * statistics.median(times):,.2f} us, {cost}")


def main() -> None:
    dist.init_process_group("mpi")
    small, batch = torch.zeros(1), torch.randn(32, 512)
    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    compare("all_reduce of 4 B", lambda: dist.all_reduce(small), 2000)
    compare("DDP step", lambda: model(batch).sum().backward(), 10)


if __name__ == "__main__":
    main()
