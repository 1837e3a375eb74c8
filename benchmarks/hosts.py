"""Starts ranks on this machine, or on test hosts behind an emulated switch."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
NETWORKS = HERE.parent / "tests" / "backend"
# In microseconds. A Jetson's network port holds interrupts back for up to that long.
USUAL_DELAY = 500
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]
ISOLATED += ["--pid", "--fork", "--kill-child", "--mount-proc"]

# About what an x86 core takes to code and decode a byte.
_CODEC_NANOSECONDS = 1

_ENVIRONMENT = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin"]),
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "PYTORCH_MPI_COMPRESSION": "auto",  # The results' labels take the default for granted.
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # The test hosts have no DNS, which PyTorch warns about.
    "HF_HUB_OFFLINE": "1",  # The test hosts reach no network.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def output_of(*command: object, **variables: str) -> str:
    words = [str(word) for word in command]
    env = os.environ | _ENVIRONMENT | variables
    return subprocess.run(words, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


class Cluster(NamedTuple):
    """Two cores cannot fill many gigabit links, so slower ones stand for those.

    The delay and the codec are given for a gigabit link, and are slowed as much as the link is.
    """

    hosts: int
    ranks_on_each: int = 1
    rate: int = 0  # In Mbit/s, of each link and each port. Zero is no limit.
    queue: str = "128kb"
    delay: int = USUAL_DELAY
    codec: float = 1  # How many times as slow as on this machine.
    # As switch.sh takes them. They then have `rate`, and the switch a quarter of it.
    cables: str = ""
    congestion: str = ""  # TCP's control of it, in place of the kernel's default.
    variables: Mapping[str, str] = {}  # For every rank.

    @property
    def slowdown(self) -> float:
        return 1000 / self.rate if self.rate else 0

    @property
    def real_delay(self) -> int:
        return round(self.delay * self.slowdown)

    def unavailable_reason(self) -> str | None:
        if self.hosts == 1:
            return None
        probe = "ip link add type bridge && ip link add name lan type veth"
        if self.rate:
            probe += " && tc qdisc add dev lan root tbf rate 1gbit burst 70kb limit 1mb"
        if self.congestion:
            probe += (
                f" && ip link set lo up && ip route add default dev lo congctl {self.congestion}"
            )
        if self.real_delay:
            probe += " && ip tuntap add mode tap"
        command = [*ISOLATED, "sh", "-c", probe]
        outcome = subprocess.run(command, env=_ENVIRONMENT, capture_output=True, text=True)
        if not outcome.returncode:
            return None
        return f"it needs iproute2, user namespaces and the kernel's help: {outcome.stderr.strip()}"

    def _on_first_host(self, folder: Path) -> list[object]:
        """Return the words that make the hosts, to put before a command."""
        if self.hosts == 1:
            return []
        shape = [f"QUEUE={self.queue}", f"DELAY={self.real_delay}", f"CABLES={self.cables}"]
        shape.append(f"CONGESTION={self.congestion}")
        if self.rate:
            switch = self.rate // 4 if self.cables else self.rate
            shape += [f"RATE={switch}mbit", f"CABLE_RATE={self.rate}mbit"]
        return [*ISOLATED, "env", *shape, NETWORKS / "switch.sh", folder, self.hosts]

    def _on_each_rank(self, folder: Path) -> list[object]:
        words: list[object] = [sys.executable, NETWORKS / "on_cables.py"] if self.cables else []
        if (times := self.codec * self.slowdown) > 1:
            library = folder / "slow_codec.so"
            output_of("mpicc", "-O2", "-shared", "-fPIC", HERE / "slow_codec.c", "-o", library)
            added = (times - 1) * _CODEC_NANOSECONDS
            words += ["env", f"LD_PRELOAD={library}", f"SLOW_CODEC={added}"]
        return words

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
        mpirun += [word for pair in self.variables.items() for word in ("-x", "=".join(pair))]
        rank = [*self._on_each_rank(folder), sys.executable, *program]
        sys.stderr.write(output_of(*self._on_first_host(folder), *mpirun, *rank))
