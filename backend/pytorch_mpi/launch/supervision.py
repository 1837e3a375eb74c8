"""Runs mpirun, and sees to it that a failed job ends everywhere."""

import math
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.launch import protocol
from pytorch_mpi.launch.survey import Node

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_ANSWER_SECONDS = 10


class Outcome(NamedTuple):
    # As a shell reports it: 128 and the number, for a signal.
    status: int
    timed_out: bool
    was_interrupted: bool
    # The nodes that went silent or away while the job ran.
    lost: list[Node]
    # Only if it was captured.
    output: list[bytes]


def run(
    words: Sequence[str],
    variables: Mapping[str, str],
    nodes: Sequence[Node],
    *,
    capture: bool = False,
    timeout: float = math.inf,
) -> Outcome:
    """Return once the job has ended on every node that can be reached."""
    job = secrets.token_hex(8)
    if silent := _ask_all(nodes, {"watch": job}, _ANSWER_SECONDS):
        raise silent[0].lost()
    # Before Slurm 22.05, mpirun's step would otherwise wait for those of the agents.
    environment = {**os.environ, **variables, protocol.JOB_VARIABLE: job, "SLURM_OVERLAP": "1"}
    mpirun = subprocess.Popen(
        words,
        env=environment,
        stdin=subprocess.DEVNULL if capture else None,
        stdout=subprocess.PIPE if capture else None,
        stderr=subprocess.STDOUT if capture else None,
        # mpirun ends the job on a hang-up even if it was told to ignore that.
        start_new_session=_is_under_nohup(),
    )
    output: list[bytes] = []
    reader = threading.Thread(target=output.extend, args=[mpirun.stdout or ()], daemon=True)
    reader.start()
    with _relaying_signals(mpirun) as received:
        deadline = time.monotonic() + timeout
        while not _has_ended(mpirun, 0.2) and time.monotonic() < deadline:
            if received or any(node.connection.has_failed for node in nodes):
                break
        timed_out = mpirun.poll() is None and time.monotonic() >= deadline
        gone = [node for node in nodes if node.connection.exit_status is not None]
        if timed_out or (gone and not received):
            mpirun.terminate()
        is_stuck = not _has_ended(mpirun, protocol.GRACE_SECONDS)
        mpirun.kill()
        status = _status(received, nodes, None if is_stuck else mpirun.wait())
        silent = _ask_all(nodes, {"finish": status}, 2)
    reader.join(1)
    return Outcome(status, timed_out, bool(received), silent if status else [], output)


def _ask_all(nodes: Sequence[Node], request: protocol.Message, timeout: float) -> list[Node]:
    """Return the nodes that did not answer."""
    for node in nodes:
        node.connection.send(request)
    deadline = time.monotonic() + timeout
    return [node for node in nodes if node.connection.receive(deadline) is None]


def _has_ended(process: subprocess.Popen[bytes], timeout: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    return process.returncode is not None


def _status(signals: Sequence[int], nodes: Sequence[Node], of_mpirun: int | None) -> int:
    if signals:
        status = -signals[0]
    elif of_mpirun is None:
        status = next(filter(None, (node.connection.rank_status for node in nodes)), 1)
    else:
        status = of_mpirun
    return 128 - status if status < 0 else status


@contextmanager
def _relaying_signals(mpirun: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Yield the list of the signals that have asked for the job's end."""
    received: list[int] = []

    def relay(number: int, _: object) -> None:
        if number in _ENDING_SIGNALS:
            received.append(number)
        # A terminal sends Ctrl-C to mpirun too, which takes a second one as impatience.
        if number != signal.SIGINT or _is_under_nohup() or not _is_in_foreground():
            mpirun.send_signal(number)

    numbers = [*_ENDING_SIGNALS, *_PASSED_SIGNALS]
    if _is_under_nohup():
        numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, relay) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            # None stands for a preloaded library's, which Python cannot put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _is_under_nohup() -> bool:
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def _is_in_foreground() -> bool:
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
