"""Runs the comparison with this Python's PyTorch and MPI, and prints the results as JSON."""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import names
import options
from names import Json

HERE = Path(__file__).resolve().parent
TWO_HOSTS = HERE.parent / "tests" / "backend" / "two_hosts.sh"
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]
ISOLATED += ["--pid", "--fork", "--kill-child", "--mount-proc"]
SHAPER = "tbf rate 1gbit burst 128kb latency 20ms"

_ENVIRONMENT = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin"]),
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # The test hosts have no DNS, which PyTorch warns about.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# The scan for entry points happens with or without us, so only loading ours is timed.
_TIME_IMPORT = """
import importlib.metadata, time, torch
(ours,) = importlib.metadata.entry_points(group="torch.backends", name="pytorch_mpi")
started = time.perf_counter()
ours.load()()
print(time.perf_counter() - started)
"""


class Setting(NamedTuple):
    placement: tuple[str, ...]
    operations: tuple[str, ...]
    sizes: tuple[int, ...]
    samples_divisor: int = 1  # For a setting whose calls are slow.


_ONE_ON_EACH = ("--host", "10.77.0.1,10.77.0.2", "-n", "2")
SETTINGS = {
    names.ONE_MACHINE: Setting(("-n", "2"), names.OPERATIONS, names.ALL_SIZES),
    names.FOUR_RANKS: Setting(("-n", "4"), ("all_reduce",), names.SOME_SIZES),
    names.TCP: Setting(_ONE_ON_EACH, ("all_reduce",), names.SOME_SIZES),
    names.SHAPED: Setting(_ONE_ON_EACH, ("all_reduce",), names.SOME_SIZES, samples_divisor=3),
}


def output_of(*command: object, **variables: str) -> str:
    words = [str(word) for word in command]
    return subprocess.run(
        words, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def unavailable_reason(name: str) -> str | None:
    """Say why this machine cannot provide the setting, if it cannot."""
    if name not in (names.TCP, names.SHAPED):
        return None
    probe = "ip link add name lan type veth"
    if name == names.SHAPED:
        probe += f" && tc qdisc add dev lan root {SHAPER}"
    outcome = subprocess.run([*ISOLATED, "sh", "-c", probe], capture_output=True, text=True)
    if outcome.returncode:
        return f"it needs iproute2, user namespaces and the kernel's help: {outcome.stderr.strip()}"
    return None


def link_speed(on_hosts: list[object]) -> float:
    """Return the bytes per second that iperf3 gets in each direction, with both in use."""
    script = """
        "$PRTE_MCA_plm_ssh_agent" second iperf3 --server --one-off --daemon
        sleep 0.5
        iperf3 --client 10.77.0.2 --bidir --omit 1 --time 3 --json
    """
    end = json.loads(output_of(*on_hosts, "sh", "-ec", script))["end"]
    directions = (end["sum_received"], end["sum_received_bidir_reverse"])
    return sum(float(each["bits_per_second"]) for each in directions) / 2 / 8


def measure(name: str, args: argparse.Namespace, folder: Path) -> Json:
    if reason := unavailable_reason(name):
        return {"skipped": reason}
    setting = SETTINGS[name]
    plan = {
        "operations": args.operations or setting.operations,
        "sizes": [size for sizes in args.sizes for size in sizes] or setting.sizes,
        "dtype": args.dtype,
        "samples": max(2, args.samples // setting.samples_divisor),
        "extras": name == names.ONE_MACHINE and not args.sizes,
        "c_library": str(folder / "from_c.so"),
    }
    on_hosts: list[object] = []
    if name in (names.TCP, names.SHAPED):
        shaper = SHAPER if name == names.SHAPED else ""
        on_hosts = [*ISOLATED, "env", f"QDISC={shaper}", TWO_HOSTS, folder]
    mpirun = ["mpirun", "--oversubscribe", "--bind-to", "none", *setting.placement]
    program = [sys.executable, HERE / "ranks.py", json.dumps(plan), folder / "results"]
    sys.stderr.write(output_of(*on_hosts, *mpirun, *program))

    results: Json = json.loads((folder / "results").read_text())
    if name == names.SHAPED and shutil.which("iperf3"):
        results["link_bytes_per_second"] = link_speed(on_hosts)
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
    os.environ.update(_ENVIRONMENT)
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
