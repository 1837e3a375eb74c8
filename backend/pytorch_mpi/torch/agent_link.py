"""The backend's side of `pytorch-mpi run`, if that has started the job."""

import atexit
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import Record, Usage

REPORT_EVERY_SECONDS = 2


def own_address() -> str | None:
    return os.environ.get(protocol.ADDRESS_VARIABLE) or None


def own_cables() -> list[str]:
    return os.environ.get(protocol.CABLES_VARIABLE, "").replace(",", " ").split()


def rank_and_size() -> tuple[int, int]:
    """These need no process group."""
    (_, rank, _), (_, size, _), *_ = protocol.RANK_VARIABLES
    return int(os.environ.get(rank, "0")), int(os.environ.get(size, "1"))


def heed_stopping(native: ModuleType) -> None:
    if job := os.environ.get(protocol.JOB_VARIABLE):
        native.set_stopping_socket(protocol.stopping_socket(job))


def send(record: Record) -> None:
    job = os.environ.get(protocol.JOB_VARIABLE, "")
    with suppress(OSError), socket.socket(socket.AF_UNIX) as agent:
        agent.setblocking(False)
        agent.connect(protocol.agent_socket(job))
        agent.send(protocol.encode(job) + protocol.encode(record), socket.MSG_NOSIGNAL)


def in_this_process(action: Callable[[], None]) -> Callable[[], None]:
    """A forked child inherits the handlers for its exit."""
    own_process = os.getpid()
    return lambda: action() if os.getpid() == own_process else None


def report_usage(native: ModuleType, rank: int) -> None:
    """Again and again, so that a rank which is killed still has a line in the report."""
    if not os.environ.get(protocol.REPORT_VARIABLE):
        return
    started = time.monotonic()
    native.count_usage(True)

    def send_usage() -> None:
        send(Usage(rank, time.monotonic() - started, **native.read_usage()))

    def keep_sending() -> None:
        while True:
            time.sleep(REPORT_EVERY_SECONDS)
            send_usage()

    atexit.register(in_this_process(send_usage))
    threading.Thread(target=keep_sending, name="mpi report", daemon=True).start()
