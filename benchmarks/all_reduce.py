"""Times all-reduce on the mpi backend and on Gloo, in a job that you start yourself.

mpirun -n 2 --bind-to none python benchmarks/all_reduce.py [BYTES ...]
"""

import argparse
import statistics

import contenders
import names
import report
import torch
import torch.distributed as dist

from pytorch_mpi.bench import timing
from pytorch_mpi.bench.cases import Case
from pytorch_mpi.bench.options import parse_samples
from pytorch_mpi.bench.table import format_size

SECONDS_PER_SAMPLE = 0.05


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time all-reduce on the mpi backend and on Gloo.")
    parser.add_argument("sizes", nargs="*", type=int, default=names.SOME_SIZES, metavar="BYTES")
    parser.add_argument(
        "--samples", type=parse_samples, default=15, help="for each size (default: 15)"
    )
    parser.add_argument("--dtype", choices=names.DTYPES, default="float32")
    arguments = parser.parse_args()
    itemsize = getattr(torch, arguments.dtype).itemsize
    if any(size <= 0 or size % itemsize for size in arguments.sizes):
        parser.error(f"each size must be a positive multiple of {itemsize} bytes")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take the ranks' cores.
    dist.init_process_group("mpi")
    if dist.get_world_size() < 2:
        raise SystemExit("One rank has nothing to send. Start this with `mpirun -n 2`.")
    groups = {names.OURS: dist.group.WORLD, names.GLOO: dist.new_group(backend="gloo")}

    rows = []
    for size in arguments.sizes:
        case = Case("all_reduce", arguments.dtype, size)
        loops = contenders.loops_for(case, groups)
        contenders.require_right(case, loops)
        times = timing.time_interleaved(loops, arguments.samples, SECONDS_PER_SAMPLE, case.refill())
        ours, gloo = times.values()
        contenders.require_right(case, loops)
        ratio = statistics.median(gloo) / statistics.median(ours)
        rows.append((format_size(size), *map(report.format_times, (ours, gloo)), f"{ratio:.1f}"))
    if dist.get_rank() == 0:
        print(
            f"All-reduce of {arguments.dtype} on {dist.get_world_size()} ranks, PyTorch "
            f"{torch.__version__}. Microseconds: median (quartiles) of {arguments.samples} "
            "samples.\n"
        )
        print(report.table(("Size", "mpi", "Gloo", "Times as fast"), rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
