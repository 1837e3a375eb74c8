"""Runs mpirun once, and sees to it that a job which fails or is stopped ends everywhere."""

import math
import os
import secrets
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from pytorch_mpi.launch import lifeline, protocol, signals, variables
from pytorch_mpi.launch.connection import is_in_slurm_job
from pytorch_mpi.launch.layout import Layout
from pytorch_mpi.launch.survey import Node

_ANSWER_SECONDS = 10
# The two ends of a lifeline notice its break within a second of each other.
_SELF_ENDING_SECONDS = 3


@dataclass(frozen=True)
class Options:
    """Times are in seconds."""

    grace: int = 30
    lost_after: int = 10
    timeout: float = math.inf
    capture: bool = False
    # For rank 0, in place of the launcher's own.
    stdin: int | None = None
    watches_health: bool = False
    # Of the attempts before this one. What is left of those is killed first.
    earlier_jobs: Sequence[str] = ()


class Outcome(NamedTuple):
    job: str
    # As a shell reports it: 128 and the number, for a signal.
    status: int
    timed_out: bool
    was_interrupted: bool
    # The monotonic time by which the ranks of nodes that could not be reached have ended too.
    all_gone_at: float
    # Only if it was captured.
    output: list[bytes]


def run(
    words: Sequence[str],
    chosen: Mapping[str, str],
    layout: Layout,
    options: Options,
    say: Callable[[str], None],
) -> Outcome:
    """Return once the job has ended on every node that can be reached.

    The ranks get the `chosen` variables from their agents.
    """
    output: list[bytes] = []
    with ExitStack() as stack:
        agents = _Agents(layout, chosen, options, say, stack)
        received = stack.enter_context(signals.receiving())
        mpirun = _start(words, {**chosen, protocol.JOB_VARIABLE: agents.job}, options)
        reader = threading.Thread(target=output.extend, args=[mpirun.stdout or ()], daemon=True)
        reader.start()

        def wait(seconds: float, is_over: Callable[[], object]) -> bool:
            """Return whether the time has run out."""
            deadline = time.monotonic() + seconds
            while not (_has_ended(mpirun, 0.1) or agents.find_lost() or is_over()):
                while received.to_pass_on:
                    mpirun.send_signal(received.to_pass_on.pop(0))
                if time.monotonic() >= deadline:
                    return True
            return False

        timed_out = wait(options.timeout, lambda: received.ending or agents.have_failed_rank())
        may_save = options.grace and not (received.is_urgent or agents.have_failed_rank())
        if received.ending and may_save and agents.pass_on(received.ending):

            def is_over() -> bool:
                return received.is_urgent or agents.have_stopped()

            if wait(min(options.grace, protocol.GRACE_SECONDS), is_over):
                say(f"waiting up to {options.grace} s for the ranks to save; Ctrl-C ends them now")
                if wait(options.grace - protocol.GRACE_SECONDS, is_over):
                    say("warning: the ranks have not ended in time\n  Raise --grace.")

        is_ended_by_us = mpirun.poll() is None and bool(timed_out or received.ending or agents.lost)
        if is_ended_by_us:
            mpirun.send_signal(signal.SIGHUP)
        is_stuck = not _has_ended(mpirun, 1 if received.is_urgent else protocol.GRACE_SECONDS)
        mpirun.kill()
        status = mpirun.wait()
        is_doubtful = is_stuck or is_ended_by_us
        if not (status or is_doubtful or agents.confirm_success(lambda: received.ending)):
            say("error: mpirun has ended before the ranks did\n  What it said is printed above.")
            is_doubtful = True
        if received.ending:
            status = -received.ending
        elif is_doubtful:
            status = agents.rank_status() or 1
        status = 128 - status if status < 0 else status
        all_gone_at = agents.finish(status)
    reader.join(1)
    return Outcome(agents.job, status, timed_out, bool(received.ending), all_gone_at, output)


class _Agents:
    """The launcher's side of the agents' watch over one job."""

    def __init__(
        self,
        layout: Layout,
        chosen: Mapping[str, str],
        options: Options,
        say: Callable[[str], None],
        stack: ExitStack,
    ) -> None:
        self.job = secrets.token_hex(8)
        # With the time at which each was found to be.
        self.lost: dict[Node, float] = {}
        self._nodes, self._lost_after, self._say = layout.nodes, options.lost_after, say
        self._ranks = layout.ranks
        self._lifelines: dict[Node, socket.socket] = {}
        addresses = {
            node: end.address
            for node, end in zip(layout.nodes, layout.control_network, strict=True)
            if node is not layout.launcher
        }
        shared = {"watch": self.job, "lost_after": options.lost_after}
        shared |= {"earlier": options.earlier_jobs, "health": options.watches_health}
        sent = {name: value for name, value in chosen.items() if name != protocol.JOB_VARIABLE}
        for node in self._nodes:
            own = (
                variables.kept_from_mpirun(under_slurm=is_in_slurm_job())
                if node is layout.launcher
                else {}
            )
            packed = protocol.pack_variables(own | sent)
            node.connection.send(shared | {"address": addresses.get(node), "variables": packed})
        deadline = time.monotonic() + _ANSWER_SECONDS
        for node in self._nodes:
            if (answer := node.connection.receive(deadline)) is None:
                raise node.lost()
            if port := answer["port"]:
                try:
                    line = lifeline.connect(addresses[node], port, self.job, options.lost_after)
                except OSError:
                    raise node.lost() from None
                self._lifelines[node] = stack.enter_context(line)

    def find_lost(self) -> bool:
        poll = select.poll()
        for line in self._lifelines.values():
            poll.register(line, select.POLLIN)
        broken = {descriptor for descriptor, _ in poll.poll(0)}
        for node in self._nodes:
            is_cut = node in self._lifelines and self._lifelines[node].fileno() in broken
            if is_cut or node.connection.exit_status is not None:
                self._note_lost(node, time.monotonic())
        return bool(self.lost)

    def have_failed_rank(self) -> bool:
        return any(node.connection.has_failed_rank for node in self._nodes)

    def have_stopped(self) -> bool:
        return all(node.connection.has_stopped for node in self._nodes)

    def rank_status(self) -> int | None:
        return next(filter(None, (node.connection.rank_status for node in self._nodes)), None)

    def pass_on(self, number: int) -> bool:
        """All nodes learn of the stop first, so that no rank's exit ends the others."""
        if self.lost:
            return False
        self._ask_all({"stop": self.job}, "stopping")
        for node in self._nodes:
            node.connection.send({"signal": number})
        return True

    def confirm_success(self, is_cancelled: Callable[[], object]) -> bool:
        """mpirun can exit with status 0 when it has lost a daemon, and so killed the ranks."""
        for node, count in self._ranks.items():
            node.connection.send({"confirm": count})
            while not (answer := node.connection.receive(time.monotonic() + 0.1)):
                if is_cancelled() or (self.find_lost() and node in self.lost):
                    return False
            if not answer["confirmed"]:
                return False
        return True

    def finish(self, status: int) -> float:
        """Return the time by which lost nodes have ended their ranks themselves."""
        silent = self._ask_all({"finish": status}, "finished")
        noticed = list(self.lost.values())
        for node in silent if status else ():
            noticed.append(time.monotonic() + self._lost_after)
            line = self._lifelines.get(node)
            if line and not lifeline.is_answering(line):
                self._note_lost(node, time.monotonic())
        return max(noticed, default=0) + _SELF_ENDING_SECONDS

    def _note_lost(self, node: Node, when: float) -> None:
        if node not in self.lost:
            self.lost[node] = when
            self._say(f"error: {node.lost()}")

    def _ask_all(self, request: protocol.Message, key: str) -> list[Node]:
        """Return the nodes that gave no answer with that key. A late one may come before it."""
        nodes = [node for node in self._nodes if node not in self.lost]
        for node in nodes:
            node.connection.send(request)
        deadline = time.monotonic() + 2

        def answers(node: Node) -> bool:
            return any(
                key in each for each in iter(lambda: node.connection.receive(deadline), None)
            )

        return [node for node in nodes if not answers(node)]


def _start(
    words: Sequence[str], chosen: Mapping[str, str], options: Options
) -> subprocess.Popen[bytes]:
    kept = variables.kept_from_mpirun(under_slurm=is_in_slurm_job())
    inherited = {name: value for name, value in os.environ.items() if name not in kept}
    with signals.kept_from_children():
        return subprocess.Popen(
            words,
            # Before Slurm 22.05, mpirun's step would otherwise wait for those of the agents.
            env={**inherited, **chosen, "SLURM_OVERLAP": "1"},
            stdin=subprocess.DEVNULL if options.capture else options.stdin,
            stdout=subprocess.PIPE if options.capture else None,
            stderr=subprocess.STDOUT if options.capture else None,
            # mpirun ends the job on a hang-up even if it was told to ignore that.
            start_new_session=signals.is_under_nohup(),
        )


def _has_ended(process: subprocess.Popen[bytes], timeout: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    return process.returncode is not None
