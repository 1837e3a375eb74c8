"""The agent's watch over a job on its host, whoever has started the ranks.

mpirun waits for every host when it ends a job, which over a cut link takes a quarter of an hour. So
once a rank has failed, a host is lost or the launcher has gone, the agent ends what is left here.
"""

import functools
import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

from pytorch_mpi.agent import lifeline, probes, processes
from pytorch_mpi.agent.calls import in_background, remote, tell
from pytorch_mpi.agent.health import HealthLog
from pytorch_mpi.agent.ranks.memory import MemoryLog
from pytorch_mpi.agent.ranks.output import Forwarder
from pytorch_mpi.cluster import node, protocol
from pytorch_mpi.cluster.records import Endpoint, Event, Exit, Record, Step, Usage

_SAMPLE_EVERY_SECONDS = 1


@dataclass
class _Watch:
    job: str = ""
    # mpirun's daemon does not carry the mark. Its start time tells it from a reused id.
    daemons: dict[int, bytes | None] = field(default_factory=dict)
    # Each with its rank.
    wrappers: dict[int, int] = field(default_factory=dict)
    output: Forwarder = field(default_factory=Forwarder)
    memory: MemoryLog = field(default_factory=MemoryLog)
    status: int | None = None
    succeeded: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    is_over: threading.Event = field(default_factory=threading.Event)

    def tell(self, message: Record) -> None:
        """The doctor runs one job after another."""
        if not self.is_over.is_set():
            tell(message)

    def end(self, status: int) -> None:
        """What a successful job leaves running, it means to."""
        self.status = status
        self.is_over.set()
        if status != 0:
            processes.kill_all(
                lambda: processes.still_running(self.daemons) + processes.find_marked(self.job)
            )


_watch = _Watch()
_exiting = threading.Lock()
at_exit = ExitStack()


@remote
def watch(job: str, earlier: list[str], variables: list[list[str]]) -> None:
    """What is left of the `earlier` attempts is killed first. The ranks fetch the variables."""
    global _watch
    probes.close()
    for each in earlier:
        processes.kill_all(functools.partial(processes.find_marked, each))
    _watch = _Watch(job)
    listener = socket.create_server(protocol.agent_socket(job), family=socket.AF_UNIX)
    in_background(_accept_ranks, _watch, listener, variables)


@remote
def offer_lifeline(address: str, seconds: int, peer: str) -> Endpoint:
    return lifeline.offer(address, seconds, functools.partial(_lose, peer))


@remote
def take_lifeline(endpoint: Endpoint, seconds: int, peer: str) -> None:
    """For a job without a launcher of ours, whose place the first host takes."""
    try:
        lifeline.connect(endpoint, seconds, functools.partial(_lose, peer))
    except OSError:
        _lose(peer)


@remote
def watch_health() -> None:
    def sample(own: _Watch, log: HealthLog) -> None:
        while not own.is_over.is_set():
            for message in (log.sample(), *own.memory.sample(dict(own.wrappers))):
                own.tell(message)
            time.sleep(_SAMPLE_EVERY_SECONDS)

    in_background(sample, _watch, HealthLog())


@remote
def acknowledge_output() -> None:
    _watch.output.acknowledge()


@remote
def announce_stop() -> None:
    stopping = at_exit.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    stopping.bind(protocol.stopping_socket(_watch.job))


@remote
def pass_on(number: int) -> None:
    """Signal the ranks, and tell the launcher when those that handle it have ended."""
    programs = processes.find_recipients(set(_watch.wrappers), number)
    handlers = {p: processes.start_time(p) for p in programs if processes.handles(p, number)}
    for program in programs:
        with suppress(OSError):
            os.kill(program, number)

    def await_handlers() -> None:
        while processes.still_running(handlers):
            time.sleep(0.05)
        _watch.tell(Event("stopped"))

    in_background(await_handlers)


@remote
def confirm(ranks: int) -> bool:
    """Whether so many have succeeded. mpirun has ended, so what they said is about to be read."""
    return all(_watch.succeeded.acquire(timeout=2) for _ in range(ranks))


@remote
def finish(status: int) -> None:
    _watch.end(status)
    _watch.output.drain()


def abandon() -> NoReturn:
    """For when the launcher cannot ask. Behind a cut link, stdin would stay open for hours."""
    _exiting.acquire()
    if is_unfinished := bool(_watch.job) and not _watch.is_over.is_set():
        _watch.end(1)
    at_exit.close()
    os._exit(is_unfinished)


def _lose(peer: str) -> None:
    with suppress(OSError):
        print(f"pytorch-mpi: error: {node.lost(peer)}", file=sys.stderr, flush=True)
    abandon()


def _accept_ranks(own: _Watch, listener: socket.socket, variables: object) -> None:
    while True:
        in_background(_follow, own, listener.accept()[0], variables)


def _follow(own: _Watch, connection: socket.socket, variables: object) -> None:
    """Each caller first gives the job's id. A wrapper or a mounter then stays."""
    process, status = protocol.find_own_peer(connection), None
    with suppress(ConnectionError), connection, connection.makefile("rb") as lines:
        messages = map(protocol.decode, lines)
        if process is None or next(messages, None) != own.job:
            return
        for message in messages:
            match message:
                case Usage() | Step() | Event("ready"):
                    own.tell(message)
                case Exit():
                    is_killed = message.status == 128 + signal.SIGKILL
                    own.tell(
                        replace(message, is_for_memory=is_killed and own.memory.has_just_run_out())
                    )
                case Event("mounted"):
                    own.is_over.wait()
                    connection.sendall(protocol.encode(Event("ended", own.status)))
                case Event("joined", int(rank)):
                    own.wrappers[process] = rank
                    daemon = processes.parent_of(process)
                    own.daemons.setdefault(daemon, processes.start_time(daemon))
                    own.tell(message)
                    connection.sendall(protocol.encode(variables))
                    own.output.add(rank, socket.recv_fds(connection, 1, 4)[1])
                case Event("ended", 0):
                    own.succeeded.release()
                    status = 0
                case Event("ended"):
                    status = message.number
    if process in own.wrappers:
        del own.wrappers[process]
        if status != 0:
            own.tell(Event("ended", status))
            # Later than the launcher, which asks for this itself if it can.
            if not own.is_over.wait(protocol.GRACE_SECONDS + 3):
                abandon()
