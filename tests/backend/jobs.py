"""Starts real MPI jobs for the tests."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

HERE = Path(__file__).parent
HAS_NCCL = hasattr(torch._C, "_nccl_version")
# Generous: a loaded two-core machine must pass too.
PATIENCE = 300

_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # Many tests fail a call, and none is to write to the home.
    "PYTHONDONTWRITEBYTECODE": "",  # Without bytecode, every rank compiles torch again.
}
if HAS_NCCL:
    _SETTINGS["PYTORCH_MPI_REPLACES"] = "nccl"  # As `auto` does where there is none.
_FOREIGN = ("PYTORCH_MPI_", "MASTER_", "SLURM_", "TORCHELASTIC_", "RANK", "WORLD_SIZE")
_PRELUDE = """\
import os, sys, time
from datetime import timedelta
import torch
import torch.distributed as dist
"""


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    return inherited | _SETTINGS | {name: str(value) for name, value in variables.items()}


def mpirun(ranks):
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]


def torchrun(workers):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={workers}",
        *rendezvous,
    ]


def start(command, **variables):
    return subprocess.Popen(
        command,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def stop(process):
    """Terminate before killing, so that mpirun takes its ranks with it."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(30)
    process.kill()
    process.wait()


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    ended_at: float

    @property
    def lines(self):
        return sorted(self.stdout.splitlines())

    def succeeded(self):
        assert self.status == 0, self.stdout + self.stderr
        return self


def finish(process, patience=PATIENCE):
    try:
        stdout, stderr = process.communicate(timeout=patience)
    finally:
        stop(process)
    return Outcome(process.returncode, stdout, stderr, time.time())


def write_script(folder, *parts):
    """Write a program that has the usual imports, and `say` to print one whole line."""
    script = folder / "script.py"
    say = "def say(*words): os.write(1, (' '.join(map(str, words)) + '\\n').encode())\n"
    script.write_text(_PRELUDE + say + "\n".join(map(textwrap.dedent, parts)))
    return script


def run_script(folder, source, ranks=None, **variables):
    """Run `source` under mpirun, or with plain Python if no number of ranks is given."""
    launcher = mpirun(ranks) if ranks else []
    return finish(start([*launcher, sys.executable, write_script(folder, source)], **variables))


def report_of(folder, source, ranks, *options, **variables):
    """Return what `pytorch-mpi run --report` says of the job, as data and as text."""
    command = ["pytorch-mpi", "run", "--no-config", "-n", str(ranks), *options, "--report"]
    command += ["--report-json", folder / "report.json", write_script(folder, source)]
    outcome = finish(start(command, XDG_STATE_HOME=folder, **variables)).succeeded()
    return json.loads((folder / "report.json").read_text()), outcome.stderr
