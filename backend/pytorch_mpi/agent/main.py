"""Runs on each host for the length of a launch, and answers calls on stdin and stdout."""

import sys
import traceback

from pytorch_mpi import version
from pytorch_mpi.agent import calls, daemon, features, machine, monitor, probes, processes  # noqa: F401
from pytorch_mpi.agent.files import inventory, mount_points  # noqa: F401
from pytorch_mpi.agent.ranks import capacity, server_address  # noqa: F401
from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import Event


def main() -> None:
    processes.ignore_warning_signals()
    calls.tell(Event("hello", version.AGENT_PROTOCOL))
    try:
        for call in filter(None, map(protocol.decode, sys.stdin.buffer)):
            calls.answer(call)
    except Exception:
        traceback.print_exc()
    daemon.await_end()
    monitor.abandon()
