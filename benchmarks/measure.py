"""Runs the comparison with this Python's PyTorch and MPI, and prints the results as JSON."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import names
import options
from hosts import Cluster, output_of
from names import Json

HERE = Path(__file__).resolve().parent
# The scan for entry points happens with or without us, so only loading ours is timed.
_TIME_IMPORT = """
import importlib.metadata, time, torch
(ours,) = importlib.metadata.entry_points(group="torch.backends", name="pytorch_mpi")
started = time.perf_counter()
ours.load()()
print(time.perf_counter() - started)
"""


class Setting(NamedTuple):
    cluster: Cluster
    operations: tuple[str, ...] = ("all_reduce",)
    sizes: tuple[int, ...] = names.SOME_SIZES
    only_gloo: bool = False  # Where MPI's own collectives take seconds.


def _on_links(cluster: Cluster, operations: tuple[str, ...] = names.OPERATIONS[:2]) -> Setting:
    return Setting(cluster, operations, (16 << 20,), only_gloo=True)


# More hosts get slower links, so that two cores are not the limit. A ring's hosts are listed in
# another order than they are cabled.
SETTINGS = {
    names.ONE_MACHINE: Setting(Cluster(1, 2), names.OPERATIONS, names.ALL_SIZES),
    names.FOUR_RANKS: Setting(Cluster(1, 4)),
    names.TCP: Setting(Cluster(2)),
    names.SHAPED: _on_links(Cluster(2, rate=1000), names.OPERATIONS),
    names.THREE_HOSTS: _on_links(Cluster(3, rate=250), names.OPERATIONS),
    names.FOUR_HOSTS: _on_links(Cluster(4, rate=250), names.OPERATIONS),
    names.EIGHT_HOSTS: _on_links(Cluster(8, rate=125)),
    names.TWO_HOSTS_OF_FOUR: _on_links(Cluster(2, 4, 250)),
    names.FOUR_HOSTS_OF_TWO: _on_links(Cluster(4, 2, 250)),
    names.RING_OF_FOUR: _on_links(Cluster(4, rate=200, cables="1-3 3-2 2-4 4-1")),
    names.RING_OF_SIX: _on_links(Cluster(6, rate=200, cables="1-3 3-5 5-2 2-6 6-4 4-1")),
    names.FOUR_LINKS: _on_links(Cluster(2, rate=200, cables="1-2 1-2 1-2 1-2")),
}
# The all-reduces that bound tensor-parallel decoding.
_SMALL_SIZES = (8 << 10, 128 << 10)


def measure(name: str, args: argparse.Namespace, folder: Path) -> Json:
    setting = SETTINGS[name]
    cluster = setting.cluster._replace(
        queue=args.queue, delay=args.delay, codec=args.codec, congestion=args.congestion or ""
    )
    if reason := cluster.unavailable_reason():
        return {"skipped": reason}
    sizes = [size for sizes in args.sizes for size in sizes]
    cases = [*product(args.operations or setting.operations, sizes or setting.sizes)]
    if cluster.rate and not (sizes or args.operations):
        cases = [*product(["all_reduce"], _SMALL_SIZES), *cases]
    plan = {
        "cases": cases,
        "trains": name == names.SHAPED and not sizes,
        "dtype": args.dtype,
        "samples": max(2, args.samples // 3) if cluster.rate else args.samples,
        "extras": name == names.ONE_MACHINE and not args.sizes,
        "c_library": str(folder / "from_c.so"),
        "only_gloo": setting.only_gloo,
        "ranks_on_each": cluster.ranks_on_each,
        "is_shaped": bool(cluster.rate),
    }
    cluster.run(folder, HERE / "ranks.py", json.dumps(plan), folder / "results")

    results: Json = json.loads((folder / "results").read_text())
    if cluster.rate:
        results |= {"queue": cluster.queue, "delay": cluster.real_delay}
    if plan["extras"]:
        command = [sys.executable, "-c", _TIME_IMPORT]
        results["import_seconds"] = [
            float(output_of(*command, TORCH_DEVICE_BACKEND_AUTOLOAD="0")) for _ in range(5)
        ]
    return results


def describe_machine() -> Json:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "mpi": output_of("mpirun", "--version").splitlines()[0],
    }


def main() -> None:
    args = options.parser_for(__doc__).parse_args()
    settings = {}
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "from_c.so")
            output_of("mpicc", "-O2", "-shared", "-fPIC", HERE / "from_c.c", "-o", library)
            for name in args.settings or SETTINGS:
                print(f"Measuring: {names.SETTINGS[name]}", file=sys.stderr, flush=True)
                settings[name] = measure(name, args, Path(folder))
        print(json.dumps(describe_machine() | {"dtype": args.dtype, "settings": settings}))
    except FileNotFoundError as error:
        sys.exit(f"error: {error.filename} is missing. Put Open MPI's programs on PATH.")
    except subprocess.CalledProcessError as error:
        sys.exit(
            f"error: {error.cmd[0]} ended with status {error.returncode}; its output is above."
        )


if __name__ == "__main__":
    main()
