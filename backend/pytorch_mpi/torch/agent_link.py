"""The backend's side of `pytorch-mpi run`, if that has started the job."""

import atexit
import os
import socket
import threading
import time
from contextlib import suppress
from types import ModuleType

from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import Usage

_REPORT_EVERY_SECONDS = 2


def own_address() -> str | None:
    return os.environ.get(protocol.ADDRESS_VARIABLE) or None


def own_cables() -> list[str]:
    return os.environ.get(protocol.CABLES_VARIABLE, "").replace(",", " ").split()


def heed_stopping(native: ModuleType) -> None:
    if job := os.environ.get(protocol.JOB_VARIABLE):
        native.set_stopping_socket(protocol.stopping_socket(job))


def report_usage(native: ModuleType, rank: int) -> None:
    """Again and again, so that a rank which is killed still has a line in the report."""
    if not os.environ.get(protocol.REPORT_VARIABLE):
        return
    job = os.environ.get(protocol.JOB_VARIABLE, "")
    started, own_process = time.monotonic(), os.getpid()
    native.count_usage(True)

    def send() -> None:
        if os.getpid() != own_process:
            return
        usage = Usage(rank, time.monotonic() - started, **native.read_usage())
        with suppress(OSError), socket.socket(socket.AF_UNIX) as agent:
            agent.setblocking(False)
            agent.connect(protocol.agent_socket(job))
            agent.send(protocol.encode(job) + protocol.encode(usage), socket.MSG_NOSIGNAL)

    def keep_sending() -> None:
        while True:
            time.sleep(_REPORT_EVERY_SECONDS)
            send()

    atexit.register(send)
    threading.Thread(target=keep_sending, name="mpi report", daemon=True).start()
