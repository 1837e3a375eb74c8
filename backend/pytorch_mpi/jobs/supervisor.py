"""Decides when a job is over, and with which status. It has no clock and no process of its own.

STARTING -> RUNNING [-> ANNOUNCING -> SAVING] -> ENDING [-> CONFIRMING] -> FINISHING -> OVER
"""

import enum
import math
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytorch_mpi.agent import monitor, processes
from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.node import lost
from pytorch_mpi.cluster.records import Answer, Call, Event, Record
from pytorch_mpi.jobs import signals

# For a host that is there, but may be swapping.
_PATIENCE_SECONDS = 120
_ANSWER_SECONDS = 2
# The two ends of a lifeline notice its break within a second of each other.
_SELF_ENDING_SECONDS = 3
# `timeout` and `pixi run` repeat a signal that the whole process group has had.
_ECHO_SECONDS = 0.3

Phase = enum.Enum("Phase", "STARTING RUNNING ANNOUNCING SAVING ENDING CONFIRMING FINISHING OVER")


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    grace: int = 30
    lost_after: int = protocol.LOST_AFTER_SECONDS
    timeout: float = math.inf


class Effects(NamedTuple):
    call: Callable[[str, Call[Any]], None]
    signal_mpirun: Callable[[int], None]
    is_cut_off: Callable[[str], bool]
    say: Callable[[str], None]


class Supervisor:
    def __init__(self, ranks: Mapping[str, int], limits: Limits, effects: Effects) -> None:
        """`ranks` has each host that has an agent. Times count from mpirun's start."""
        self._ranks, self._limits, self._effects = ranks, limits, effects
        self.phase, self._now, self._since = Phase.STARTING, 0.0, 0.0
        # As a shell reports it: 128 and the number, for a signal.
        self.status = 0
        self.timed_out = False
        # Whether ranks were still saving at the end of the grace.
        self.was_out_of_time = False
        # The first signal that asked for the job's end, and when it came.
        self.interruption: int | None = None
        self._interrupted_at, self._is_urgent, self._has_said_saving = 0.0, False, False
        # By then, the ranks of hosts that could not be reached have ended too.
        self.all_gone_at = 0.0
        self._lost: set[str] = set()
        self._absent = dict(ranks)
        self._failures: list[int | None] = []
        self._mpirun_status: int | None = None
        self._is_ended_by_us = False
        self._awaited: dict[str, str] = {}

    @property
    def has_started(self) -> bool:
        return not any(count > 0 for count in self._absent.values())

    def hear(self, host: str, message: Record) -> None:
        match message:
            case Event("joined"):
                self._absent[host] -= 1
            case Event("ended", status):
                self._failures.append(status)
            case Event("closed") if self.phase != Phase.FINISHING:
                self._lose(host)
            case Answer("confirm", False):
                self._is_ended_by_us = True
            case Event(name) | Answer(name) if self._awaited.get(host) == name:
                del self._awaited[host]

    def receive_signal(self, number: int) -> None:
        if number in signals.WARNINGS:
            self._effects.signal_mpirun(number)
            return
        if self.interruption is None:
            self.interruption, self._interrupted_at = number, self._now
        is_second = self._now - self._interrupted_at > _ECHO_SECONDS
        self._is_urgent |= number == signal.SIGHUP or (number == signal.SIGINT and is_second)

    def advance(self, now: float, mpirun_status: int | None) -> None:
        self._now, self._mpirun_status = now, mpirun_status
        steps = {
            Phase.STARTING: self._run,
            Phase.RUNNING: self._run,
            Phase.ANNOUNCING: self._announce,
            Phase.SAVING: self._save,
            Phase.ENDING: self._await_mpirun,
            Phase.CONFIRMING: self._confirm,
            Phase.FINISHING: self._await_agents,
        }
        while self.phase in steps and (following := steps[self.phase](now - self._since)):
            self.phase, self._since = following, now

    def _run(self, elapsed: float) -> Phase | None:
        is_over = self._failures or self._lost or self._mpirun_status is not None
        if self.interruption and self._limits.grace and not (is_over or self._is_urgent):
            # All hosts learn of the stop first, so that no rank's exit ends the others.
            self._call(dict.fromkeys(self._ranks, monitor.announce_stop()))
            return Phase.ANNOUNCING
        self.timed_out = self._now >= self._limits.timeout
        if is_over or self.interruption or self.timed_out:
            return self._end(by_us=bool(self._lost or self.interruption or self.timed_out))
        absent = ", ".join(host for host, count in self._absent.items() if count > 0)
        if absent and elapsed >= _PATIENCE_SECONDS:
            self._effects.say(
                f"error: mpirun has not started the ranks on {absent} in {_PATIENCE_SECONDS} s\n"
                "  Run `pytorch-mpi doctor`, and check your PRTE_MCA_* and OMPI_MCA_* variables."
            )
            return self._end(by_us=True)
        return Phase.RUNNING if self.phase == Phase.STARTING and not absent else None

    def _announce(self, elapsed: float) -> Phase | None:
        if self._awaited and elapsed < _ANSWER_SECONDS:
            return None
        self._call(dict.fromkeys(self._ranks, monitor.pass_on(self.interruption or 0)))
        self._awaited = dict.fromkeys(self._ranks, "stopped")
        return Phase.SAVING

    def _save(self, elapsed: float) -> Phase | None:
        grace = self._limits.grace
        if not self._awaited or self._is_urgent or self._lost or self._mpirun_status is not None:
            return self._end(by_us=True)
        if elapsed >= grace:
            self.was_out_of_time = True
            self._effects.say("warning: the ranks have not ended in time\n  Raise --grace.")
            return self._end(by_us=True)
        if elapsed >= protocol.GRACE_SECONDS and not self._has_said_saving:
            self._has_said_saving = True
            self._effects.say(
                f"waiting up to {grace} s for the ranks to save; Ctrl-C ends them now"
            )
        return None

    def _end(self, *, by_us: bool) -> Phase:
        if by_us and self._mpirun_status is None:
            self._is_ended_by_us = True
            self._effects.signal_mpirun(signal.SIGHUP)
        return Phase.ENDING

    def _await_mpirun(self, elapsed: float) -> Phase | None:
        if self._mpirun_status is None:
            if elapsed < (1 if self._is_urgent else protocol.GRACE_SECONDS):
                return None
            self._is_ended_by_us = True
            self._effects.signal_mpirun(signal.SIGKILL)
        if self._mpirun_status or self._is_ended_by_us:
            return self._finish()
        # mpirun can exit with status 0 when it has lost a daemon, and so killed the ranks.
        self._call({host: monitor.confirm(n) for host, n in self._ranks.items() if n})
        return Phase.CONFIRMING

    def _confirm(self, elapsed: float) -> Phase | None:
        if self._awaited and not (self._is_ended_by_us or self._lost or self.interruption):
            if elapsed < _PATIENCE_SECONDS:
                return None
            for host in self._awaited:
                self._lose(host)
        if self._awaited:
            self._is_ended_by_us = True
            self._effects.say(
                "error: mpirun has ended before the ranks did\n  What it said is printed above."
            )
        return self._finish()

    def _finish(self) -> Phase:
        status = self._mpirun_status or 0
        if self.interruption:
            status = -self.interruption
        elif self._is_ended_by_us:
            status = next(filter(None, self._failures), 1)
        self.status = processes.as_shell_reports(status)
        self._call({h: monitor.finish(self.status) for h in self._ranks if h not in self._lost})
        return Phase.FINISHING

    def _await_agents(self, elapsed: float) -> Phase | None:
        if self._awaited and elapsed < _ANSWER_SECONDS:
            return None
        if self._awaited and self.status:
            for host in filter(self._effects.is_cut_off, self._awaited):
                self._lose(host)
            self.all_gone_at = self._now + self._limits.lost_after + _SELF_ENDING_SECONDS
        return Phase.OVER

    def _call(self, calls: Mapping[str, Call[Any]]) -> None:
        self._awaited = {host: call.name for host, call in calls.items()}
        for host, call in calls.items():
            self._effects.call(host, call)

    def _lose(self, host: str) -> None:
        if host not in self._lost:
            self._lost.add(host)
            self.all_gone_at = self._now + _SELF_ENDING_SECONDS
            self._effects.say(f"error: {lost(host)}")
