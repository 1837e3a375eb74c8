"""One rank of the benchmark. Rank 0 prints the results."""

import argparse
import itertools
import json
import os
import socket
import sys
from typing import NoReturn

import torch
import torch.distributed as dist

from pytorch_mpi import settings
from pytorch_mpi.bench import cases, options, table, timing
from pytorch_mpi.torch import cuda_startup

_SECONDS_PER_SAMPLE = 0.05
_FAILED, _BAD_USAGE = 1, 2


def measure(case: cases.Case, group: dist.ProcessGroup, samples: int) -> table.Row:
    call = case.call_on(group)
    finish = torch.cuda.synchronize if case.input.is_cuda else lambda: None
    right_before = case.is_right(call)
    times = timing.time_interleaved(
        {"": timing.loop_of(call, finish)}, samples, _SECONDS_PER_SAMPLE, case.refill()
    )
    right_after = case.is_right(call)
    low, median, high = table.quartiles(times[""])
    bandwidth = case.bytes / median / 1e9
    return table.Row(
        operation=case.operation,
        dtype=case.dtype_name,
        bytes=case.bytes,
        elements=case.elements,
        time_us=1e6 * median,
        quartiles_us=(1e6 * low, 1e6 * high),
        algbw_gb_per_s=bandwidth,
        busbw_gb_per_s=bandwidth * cases.bus_factor(case.operation, dist.get_world_size()),
        correct=not timing.max_over_ranks(not (right_before and right_after)),
    )


def run(args: argparse.Namespace) -> bool:
    """Print the results, and return whether all were right."""
    group = dist.group.WORLD if args.backend == "mpi" else dist.new_group(backend=args.backend)
    hosts = [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    setting = {
        "backend": args.backend,
        "device": args.device,
        "ranks": len(hosts),
        "hosts": len(set(hosts)),
        "torch": str(torch.__version__),
        "samples": args.samples,
        "compression": settings.compression() if args.backend == "mpi" else "off",
    }
    prints_table = dist.get_rank() == 0 and not args.json
    if prints_table:
        print(", ".join(f"{name}: {value}" for name, value in setting.items()))
        print(table.HEADER, flush=True)

    rows = []
    for operation, dtype, size in itertools.product(args.operations, args.dtypes, args.sizes):
        rows.append(measure(cases.Case(operation, dtype, size, args.device), group, args.samples))
        if prints_table:
            print(rows[-1], flush=True)
    if dist.get_rank() == 0 and args.json:
        print(json.dumps(setting | {"results": [row._asdict() for row in rows]}), flush=True)
    return all(row.correct for row in rows)


def unavailable_reason(args: argparse.Namespace) -> str | None:
    if dist.get_world_size() < 2:
        return "one rank has nothing to send. Start two or more, with -n 2 or a hostfile."
    if args.backend == "nccl" and not (args.device == "cuda" and dist.is_nccl_available()):
        return "nccl needs --device cuda and a PyTorch with NCCL. Choose another --backend."
    if timing.max_over_ranks(args.device == "cuda" and not torch.cuda.is_available()):
        return "PyTorch finds no GPU on at least one rank. Use --device cpu."
    return None


def stop_together(message: str, status: int) -> NoReturn:
    """The barrier keeps the launcher from ending rank 0 before it has printed."""
    if dist.get_rank() == 0:
        print(f"error: {message}", file=sys.stderr, flush=True)
    dist.barrier()
    sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m pytorch_mpi.bench",
        description="Measure the latency and bandwidth of collectives. Start it with mpirun.",
    )
    options.add_arguments(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take the ranks' cores.
    os.environ["PYTORCH_MPI_REPLACES"] = "none"  # Each backend is timed under its own name.
    try:
        if args.device == "cuda" and torch.cuda.is_available():
            torch.cuda.set_device(cuda_startup.local_gpu())
        dist.init_process_group("mpi")
        if reason := unavailable_reason(args):
            stop_together(reason, _BAD_USAGE)
        if not run(args):
            stop_together("a collective gave a wrong result. Run `pytorch-mpi doctor`.", _FAILED)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        sys.exit(f"error: {cause}" + (" Choose smaller --sizes." if "allocate" in cause else ""))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
