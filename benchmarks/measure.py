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
SWITCH = HERE.parent / "tests" / "backend" / "switch.sh"
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]
ISOLATED += ["--pid", "--fork", "--kill-child", "--mount-proc"]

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
    hosts: int
    ranks_on_each: int
    operations: tuple[str, ...] = ("all_reduce",)
    sizes: tuple[int, ...] = names.SOME_SIZES
    rate: str = ""  # Of each link, as tc writes it.
    only_gloo: bool = False  # Where MPI's own collectives take seconds.


def _on_switch(hosts: int, ranks_on_each: int, rate: str) -> Setting:
    return Setting(hosts, ranks_on_each, names.OPERATIONS, (8 << 20,), rate, only_gloo=True)


# More hosts get slower links, so that two cores are not the limit.
SETTINGS = {
    names.ONE_MACHINE: Setting(1, 2, names.OPERATIONS, names.ALL_SIZES),
    names.FOUR_RANKS: Setting(1, 4),
    names.TCP: Setting(2, 1),
    names.SHAPED: Setting(2, 1, rate="1gbit"),
    names.FOUR_HOSTS: _on_switch(4, 1, "400mbit"),
    names.EIGHT_HOSTS: _on_switch(8, 1, "200mbit"),
    names.TWO_HOSTS_OF_FOUR: _on_switch(2, 4, "400mbit"),
}


def output_of(*command: object, **variables: str) -> str:
    words = [str(word) for word in command]
    return subprocess.run(
        words, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def unavailable_reason(setting: Setting) -> str | None:
    """Say why this machine cannot provide the setting, if it cannot."""
    if setting.hosts == 1:
        return None
    probe = "ip link add type bridge && ip link add name lan type veth"
    if setting.rate:
        probe += " && tc qdisc add dev lan root tbf rate 1gbit burst 70kb limit 1mb"
    outcome = subprocess.run([*ISOLATED, "sh", "-c", probe], capture_output=True, text=True)
    if outcome.returncode:
        return f"it needs iproute2, user namespaces and the kernel's help: {outcome.stderr.strip()}"
    return None


def link_speed(on_hosts: list[object]) -> float:
    """Return the bytes per second that iperf3 gets in each direction, with both in use."""
    script = """
        "$PRTE_MCA_plm_ssh_agent" 10.77.0.2 iperf3 --server --one-off --daemon
        sleep 0.5
        iperf3 --client 10.77.0.2 --bidir --omit 1 --time 3 --json
    """
    end = json.loads(output_of(*on_hosts, "sh", "-ec", script))["end"]
    directions = (end["sum_received"], end["sum_received_bidir_reverse"])
    return sum(float(each["bits_per_second"]) for each in directions) / 2 / 8


def measure(name: str, args: argparse.Namespace, folder: Path) -> Json:
    setting = SETTINGS[name]
    if reason := unavailable_reason(setting):
        return {"skipped": reason}
    plan = {
        "operations": args.operations or setting.operations,
        "sizes": [size for sizes in args.sizes for size in sizes] or setting.sizes,
        "dtype": args.dtype,
        "samples": max(2, args.samples // 3) if setting.rate else args.samples,
        "extras": name == names.ONE_MACHINE and not args.sizes,
        "c_library": str(folder / "from_c.so"),
        "only_gloo": setting.only_gloo,
        "ranks_on_each": setting.ranks_on_each,
    }
    on_hosts: list[object] = []
    ranks = setting.hosts * setting.ranks_on_each
    mpirun = ["mpirun", "--bind-to", "none", "-n", str(ranks)]
    if setting.hosts > 1:
        on_hosts = [*ISOLATED, "env", f"RATE={setting.rate}", SWITCH, folder, setting.hosts]
        # By slot, Open MPI 5.0.7 gives the first host more than its count.
        slots = (f"10.77.0.{host + 1}:{setting.ranks_on_each}" for host in range(setting.hosts))
        mapping = f"ppr:{setting.ranks_on_each}:node:oversubscribe"
        mpirun += ["--host", ",".join(slots), "--map-by", mapping]
        if ranks > len(os.sched_getaffinity(0)):  # MPI cannot know that the hosts share cores.
            mpirun += ["--mca", "mpi_yield_when_idle", "1"]
    else:
        mpirun.append("--oversubscribe")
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
