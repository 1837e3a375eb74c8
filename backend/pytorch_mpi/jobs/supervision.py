"""Runs mpirun once, and joins the supervisor to it, to the agents, to signals and to the clock."""

import functools
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field

from pytorch_mpi.agent import lifeline, monitor
from pytorch_mpi.cluster import protocol, variables
from pytorch_mpi.cluster.connection import is_in_slurm_job
from pytorch_mpi.cluster.node import Node, ask, lost
from pytorch_mpi.cluster.records import Endpoint, Event, Exit, Health, Memory, Output, Step, Usage
from pytorch_mpi.jobs import printing, signals
from pytorch_mpi.jobs.printing import Chunk, Printer
from pytorch_mpi.jobs.supervisor import Effects, Limits, Phase, Supervisor
from pytorch_mpi.planning.layout import Layout
from pytorch_mpi.share import mounts
from pytorch_mpi.share.checks import Mount

_TICK_SECONDS = 0.02
# For the rest of the output of a job that was told to stop.
_PRINTING_SECONDS = 5


@dataclass(frozen=True)
class Options(Limits):
    capture: bool = False
    # It gets what is printed, unless that is captured, and is called from another thread.
    write: Callable[[Chunk], None] = lambda _: None
    # It is called many times a second.
    observe: Callable[["Outcome", Phase], None] = lambda *_: None
    mounts: Sequence[Mount] = ()
    # Gives a rank's input, in place of the launcher's own.
    stdin: Callable[[], AbstractContextManager[int | None]] = nullcontext
    # Of the attempts before this one. What is left of those is killed first.
    earlier_jobs: Sequence[str] = ()


@dataclass
class Outcome:
    layout: Layout
    job: str = field(default_factory=lambda: secrets.token_hex(8))
    status: int = 1
    timed_out: bool = False
    has_started: bool = False
    # Whether a server takes requests.
    is_ready: bool = False
    was_interrupted: bool = False
    was_out_of_time: bool = False
    # Until the ranks of hosts that could not be reached have ended too.
    seconds_until_gone: float = 0
    # Only if it was captured.
    output: list[bytes] = field(default_factory=list)
    # Only for a report. The numbers are ranks.
    usage: dict[int, tuple[Node, Usage]] = field(default_factory=dict)
    steps: dict[int, Step] = field(default_factory=dict)
    health: dict[Node, Health] = field(default_factory=dict)
    memory: dict[int, Memory] = field(default_factory=dict)
    exits: dict[int, Exit] = field(default_factory=dict)

    def note_memory(self, rank: int, size: int, peak: int) -> None:
        earlier = self.memory[rank].peak_bytes if rank in self.memory else 0
        self.memory[rank] = Memory(rank, size, max(peak, earlier))


def run(
    words: Sequence[str],
    chosen: Mapping[str, str],
    layout: Layout,
    options: Options,
    say: Callable[[str], None],
) -> Outcome:
    """Return once the job has ended on every host that can be reached.

    The ranks get the `chosen` variables from their agents.
    """
    outcome, nodes = Outcome(layout), {node.name: node for node in layout.nodes}
    chosen = {**chosen, protocol.JOB_VARIABLE: outcome.job}
    kept = variables.kept_from_mpirun(under_slurm=is_in_slurm_job())
    given = {n: {**kept, **chosen} if n is layout.launcher else chosen for n in layout.nodes}
    earlier = list(options.earlier_jobs)
    ask({n: monitor.watch(outcome.job, earlier, variables.pack(given[n])) for n in given})
    if protocol.REPORT_VARIABLE in chosen:
        ask(dict.fromkeys(layout.ranks, monitor.watch_health()))

    captured: list[Chunk] = []
    with ExitStack() as stack:
        broken: list[str] = []
        lifelines = _connect(layout, options.lost_after, broken.append, stack)
        shared = stack.enter_context(
            mounts.serving(options.mounts, outcome.job, broken.append, say)
        )
        received = stack.enter_context(signals.receiving())
        inherited = {name: value for name, value in os.environ.items() if name not in kept}
        stdin = subprocess.DEVNULL if options.capture else stack.enter_context(options.stdin())
        mpirun = _start(words, inherited | chosen, stdin)
        started = time.monotonic()
        assert mpirun.stdout
        printer = Printer(captured.append if options.capture else options.write, mpirun.stdout)
        ranks = {name: layout.ranks.get(node, 0) for name, node in nodes.items()}
        effects = Effects(
            lambda host, call: nodes[host].connection.send(call),
            mpirun.send_signal,
            lambda host: host in lifelines and not lifeline.is_answering(lifelines[host]),
            say,
        )
        supervisor = Supervisor(ranks, options, effects)
        while supervisor.phase != Phase.OVER:
            time.sleep(_TICK_SECONDS)
            while received:
                supervisor.receive_signal(received.pop(0))
            while broken:
                supervisor.hear(broken.pop(0), Event("closed"))
            for node in nodes.values():
                _relay(node, supervisor, outcome, printer)
            supervisor.advance(time.monotonic() - started, mpirun.poll())
            outcome.has_started = supervisor.has_started
            options.observe(outcome, supervisor.phase)
    outcome.was_interrupted = bool(supervisor.interruption)
    printer.finish(_PRINTING_SECONDS if outcome.was_interrupted else None)
    outcome.output = printing.lines_of(captured)
    outcome.status = supervisor.status or int(any(each.has_lost_data for each in shared))
    outcome.timed_out, outcome.was_out_of_time = supervisor.timed_out, supervisor.was_out_of_time
    outcome.seconds_until_gone = max(0, started + supervisor.all_gone_at - time.monotonic())
    for message in _explain_exits(outcome):
        say(message)
    return outcome


def _explain_exits(outcome: Outcome) -> Iterator[str]:
    for rank, end in sorted(outcome.exits.items()):
        if end.is_for_memory:
            host = outcome.layout.by_rank[rank].name
            yield (
                f"error: rank {rank} was killed because {host} ran out of "
                f"memory; its peak was {outcome.memory[rank].peak_bytes / 1e6:,.0f} MB\n"
                "  Use a smaller batch, fewer DataLoader workers or FSDP2, or end other programs."
            )
    statuses = {rank: end.status for rank, end in outcome.exits.items()}
    if outcome.was_interrupted and (warning := explain_stop(statuses, outcome.status)):
        yield warning


def explain_stop(statuses: Mapping[int, int | None], of_the_signal: int | None) -> str | None:
    """The job's own status is the signal's, whether or not its ranks have saved."""
    for rank, status in sorted(statuses.items()):
        if status and status != of_the_signal:
            return (
                f"warning: rank {rank} ended with status {status} while the job was stopping\n"
                "  Read its output, since it may not have saved."
            )
    return None


def _connect(
    layout: Layout, seconds: int, on_break: Callable[[str], None], stack: ExitStack
) -> dict[str, socket.socket]:
    def hang_up(line: socket.socket) -> None:
        with line, suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)

    lines = {}
    for node, endpoint in offer_lifelines(layout, seconds).items():
        name, on_end = node.name, functools.partial(on_break, node.name)
        try:
            lines[name] = lifeline.connect(endpoint, seconds, on_end, on_end)
        except OSError:
            raise lost(name) from None
        stack.callback(hang_up, lines[name])
    return lines


def offer_lifelines(layout: Layout, seconds: int) -> dict[Node, Endpoint]:
    ends = {n: end for n, end in layout.control_network.items() if n is not layout.launcher}
    peer = layout.launcher.name
    return ask({n: monitor.offer_lifeline(end.address, seconds, peer) for n, end in ends.items()})


def _relay(node: Node, supervisor: Supervisor, outcome: Outcome, printer: Printer) -> None:
    while message := node.connection.receive(0):
        match message:
            case Output(rank, stream, text):
                acknowledge = functools.partial(node.connection.send, monitor.acknowledge_output())
                printer.add(Chunk(rank, stream, text.encode("latin-1")), acknowledge)
            case Health():
                outcome.health[node] = message
            case Usage(rank, seconds):
                # Each report has a connection of its own, so they may overtake each other.
                if seconds >= outcome.usage.get(rank, (node, message))[1].seconds:
                    outcome.usage[rank] = node, message
            case Step(rank, count):
                if count >= outcome.steps.get(rank, message).count:
                    outcome.steps[rank] = message
            case Memory(rank, size, peak):
                outcome.note_memory(rank, size, peak)
            case Exit(rank, _, peak):
                outcome.note_memory(rank, 0, peak)
                outcome.exits[rank] = message
            case Event("ready"):
                outcome.is_ready = True
            case _:
                supervisor.hear(node.name, message)


def _start(
    words: Sequence[str], environment: Mapping[str, str], stdin: int | None
) -> subprocess.Popen[bytes]:
    with signals.kept_from_children():
        return subprocess.Popen(
            words,
            # Before Slurm 22.05, mpirun's step would otherwise wait for those of the agents.
            env={**environment, "SLURM_OVERLAP": "1"},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # mpirun ends the job on a hang-up even if it was told to ignore that.
            start_new_session=signals.is_under_nohup(),
        )
