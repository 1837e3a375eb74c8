"""The program of `doctor --gpu`'s jobs: one device path and one wait mode, checked and timed."""

import functools
import os
import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from pytorch_mpi import settings
from pytorch_mpi.bench import timing
from pytorch_mpi.doctor import gpu_cases, probe
from pytorch_mpi.torch import cuda_startup

# Far more than a case takes, so that a deadlock ends with the backend's own words for it.
_TIMEOUT = timedelta(seconds=30)
_SAMPLES, _SECONDS_PER_SAMPLE = 3, 0.05
_KERNEL_CYCLES = 100_000_000
# The last is the size of DistributedDataParallel's buckets.
_ELEMENTS = {"4 B": 1, "1 MiB": 1 << 18, "25 MiB": 25 << 18}


def _time_calls(group: dist.ProcessGroup) -> dict[str, float]:
    """Return the milliseconds that each call takes, until the GPU has its result."""
    tensors = {size: torch.randn(length).cuda() for size, length in _ELEMENTS.items()}
    calls = {
        f"all-reduce of {size}": functools.partial(dist.all_reduce, tensor, dist.ReduceOp.MAX)
        for size, tensor in tensors.items()
    }
    calls["broadcast of 25 MiB"] = functools.partial(dist.broadcast, tensors["25 MiB"], 0)
    loops = {
        name: timing.loop_of(functools.partial(call, group=group), torch.cuda.synchronize)
        for name, call in calls.items()
    }
    for loop in loops.values():
        loop(1)
    times = timing.time_interleaved(loops, _SAMPLES, _SECONDS_PER_SAMPLE)
    seconds = {name: statistics.median(samples) for name, samples in times.items()}

    torch.cuda._sleep(_KERNEL_CYCLES)
    started = time.perf_counter()
    dist.all_reduce(tensors["4 B"], group=group)
    seconds["host held behind a kernel"] = time.perf_counter() - started
    torch.cuda.synchronize()
    return {name: round(1000 * value, 3) for name, value in seconds.items()}


def _examine() -> None:
    torch.cuda.set_device(cuda_startup.local_gpu())
    major, minor = torch.cuda.get_device_capability()
    probe.send(gpu=f"{torch.cuda.get_device_name()} (sm_{major}{minor})", ready=True)
    chosen = settings.read()
    os.environ["PYTORCH_MPI_COMPRESSION"] = "off"  # A lossy codec would fail the cases.
    os.environ["PYTORCH_MPI_REPLACES"] = "none"  # Gloo is to be timed.
    torch.set_num_threads(1)
    dist.init_process_group("mpi", timeout=_TIMEOUT)
    cases = gpu_cases.CASES | (gpu_cases.CASES_OF_STREAMS if chosen.device_wait == "stream" else {})
    for passed, (name, case) in enumerate(cases.items()):
        probe.send(case=name, passed=passed)
        case()
    probe.send(case=None, passed=len(cases))
    milliseconds = _time_calls(dist.group.WORLD)
    if (chosen.device_path, chosen.device_wait) == ("staged", "host"):
        _time_gloo()
    probe.send(milliseconds=milliseconds)
    dist.destroy_process_group()


def _time_gloo() -> None:
    """It is only there for comparison, so its failure is no fault."""
    try:
        gloo = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        probe.send(gloo=_time_calls(gloo))
        dist.destroy_process_group(gloo)
    except RuntimeError as error:
        probe.send(gloo_error=str(error))


def main() -> None:
    step = "load"
    try:
        if probe.load():
            step = "transfer"
            _examine()
        else:
            probe.send(ready=True)
    except Exception as error:
        probe.send(failed_step=step, error=f"{type(error).__name__}: {error}")
        sys.exit(1)
