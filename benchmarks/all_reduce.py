"""Times all-reduce on the mpi backend and on Gloo, taking turns within one run.

mpirun -n 2 --bind-to none python benchmarks/all_reduce.py [BYTES ...]
"""

import argparse
import statistics
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

DEFAULT_SIZES = (4, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
SECONDS_PER_SAMPLE = 0.05
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def check_result(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Reduce values that differ by rank and by index, and that every type holds exactly."""
    pattern = torch.arange(tensor.numel()) % 7
    tensor.copy_(pattern + (dist.get_rank() == 0))
    dist.all_reduce(tensor, group=group)
    if not torch.equal(tensor, (pattern * group.size() + 1).to(tensor.dtype)):
        raise SystemExit(f"{dist.get_backend(group)} got a wrong sum for {tensor.nbytes} bytes")


def sample(tensor: torch.Tensor, group: dist.ProcessGroup, calls: int) -> float:
    """Return the seconds per call on the slowest rank."""
    tensor.zero_()  # Any other value would overflow.
    dist.barrier(group)
    started = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    seconds = torch.tensor((time.perf_counter() - started) / calls)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def measure(
    tensor: torch.Tensor, groups: Sequence[dist.ProcessGroup], samples: int
) -> list[list[float]]:
    """Return each group's samples. Taking turns spreads a passing load over all groups alike."""
    calls = []
    for group in groups:
        check_result(tensor, group)
        calls.append(max(2, round(SECONDS_PER_SAMPLE / sample(tensor, group, 10))))
    turns = [
        [sample(tensor, group, count) for group, count in zip(groups, calls, strict=True)]
        for _ in range(samples)
    ]
    for group in groups:
        check_result(tensor, group)
    return [list(column) for column in zip(*turns, strict=True)]


def format_size(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def format_times(seconds: Sequence[float]) -> str:
    low, median, high = (1e6 * value for value in statistics.quantiles(seconds, method="inclusive"))
    digits = 1 if median < 100 else 0
    return f"{median:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time all-reduce on the mpi backend and on Gloo.")
    parser.add_argument("sizes", nargs="*", type=int, default=DEFAULT_SIZES, metavar="BYTES")
    parser.add_argument("--samples", type=int, default=15, help="for each size (default: 15)")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    arguments = parser.parse_args()
    itemsize = DTYPES[arguments.dtype].itemsize
    if any(size <= 0 or size % itemsize for size in arguments.sizes):
        parser.error(f"each size must be a positive multiple of {itemsize} bytes")
    if arguments.samples < 2:
        parser.error("--samples must be at least 2")
    return arguments


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take the ranks' cores.
    dist.init_process_group("mpi")
    if dist.get_world_size() < 2:
        raise SystemExit("One rank has nothing to send. Start this with `mpirun -n 2`.")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]

    report(
        f"All-reduce of {arguments.dtype} on {dist.get_world_size()} ranks, PyTorch "
        f"{torch.__version__}. Microseconds: median (quartiles) of {arguments.samples} samples.\n"
    )
    report("| Size | mpi | Gloo | Times as fast |\n|---|---|---|---|")
    dtype = DTYPES[arguments.dtype]
    for size in arguments.sizes:
        tensor = torch.empty(size // dtype.itemsize, dtype=dtype)
        ours, gloo = measure(tensor, groups, arguments.samples)
        ratio = statistics.median(gloo) / statistics.median(ours)
        report(
            f"| {format_size(size)} | {format_times(ours)} | {format_times(gloo)} | {ratio:.1f} |"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
