"""Starts ranks on this machine, or on test hosts behind an emulated switch."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SWITCH = Path(__file__).resolve().parent.parent / "tests" / "backend" / "switch.sh"
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]
ISOLATED += ["--pid", "--fork", "--kill-child", "--mount-proc"]

_ENVIRONMENT = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin"]),
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "PYTORCH_MPI_COMPRESSION": "auto",  # The results' labels take the default for granted.
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # The test hosts have no DNS, which PyTorch warns about.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def output_of(*command: object, **variables: str) -> str:
    words = [str(word) for word in command]
    env = os.environ | _ENVIRONMENT | variables
    return subprocess.run(words, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


class Cluster(NamedTuple):
    hosts: int
    ranks_on_each: int = 1
    # Of each link and of each port, as tc writes them.
    rate: str = ""
    queue: str = "128kb"
    delay: int = 0  # In microseconds, from host to host.

    def unavailable_reason(self) -> str | None:
        if self.hosts == 1:
            return None
        probe = "ip link add type bridge && ip link add name lan type veth"
        if self.rate:
            probe += " && tc qdisc add dev lan root tbf rate 1gbit burst 70kb limit 1mb"
        if self.delay:
            probe += " && ip tuntap add mode tap"
        command = [*ISOLATED, "sh", "-c", probe]
        outcome = subprocess.run(command, env=_ENVIRONMENT, capture_output=True, text=True)
        if not outcome.returncode:
            return None
        return f"it needs iproute2, user namespaces and the kernel's help: {outcome.stderr.strip()}"

    def on_first_host(self, folder: Path) -> list[object]:
        """Return the words that make the hosts, to put before a command."""
        if self.hosts == 1:
            return []
        shape = [f"RATE={self.rate}", f"QUEUE={self.queue}", f"DELAY={self.delay}"]
        return [*ISOLATED, "env", *shape, SWITCH, folder, self.hosts]

    def run(self, folder: Path, *program: object) -> None:
        ranks = self.hosts * self.ranks_on_each
        mpirun = ["mpirun", "--bind-to", "none", "-n", str(ranks)]
        if self.hosts > 1:
            # By slot, Open MPI 5.0.7 gives the first host more than its count.
            slots = (f"10.77.0.{host + 1}:{self.ranks_on_each}" for host in range(self.hosts))
            mapping = f"ppr:{self.ranks_on_each}:node:oversubscribe"
            mpirun += ["--host", ",".join(slots), "--map-by", mapping]
            if ranks > len(os.sched_getaffinity(0)):  # MPI cannot know that the hosts share cores.
                mpirun += ["--mca", "mpi_yield_when_idle", "1"]
        else:
            mpirun.append("--oversubscribe")
        sys.stderr.write(output_of(*self.on_first_host(folder), *mpirun, sys.executable, *program))
