"""Runs on each node for the length of a launch, and answers the launcher on stdin and stdout.

It describes the node, tries its network, gives its ranks their variables, and then watches them.
mpirun waits for every node when it ends a job, which over a cut link takes a quarter of an hour. So
once a rank has failed or the launcher has gone, the agent ends what is left on its node.
"""

import functools
import signal
import sys
from contextlib import suppress

from pytorch_mpi.launch import inventory, lifeline, processes, protocol
from pytorch_mpi.launch.monitor import JobMonitor
from pytorch_mpi.launch.protocol import Message
from pytorch_mpi.launch.responder import Responder


def _send(message: Message) -> None:
    with suppress(BrokenPipeError):
        sys.stdout.buffer.write(protocol.encode(message))
        sys.stdout.buffer.flush()


def _watch(job: str, request: Message) -> JobMonitor:
    for earlier in request["earlier"]:
        processes.kill_all(functools.partial(processes.find_marked, earlier))
    monitor, port = JobMonitor(job, request["variables"], _send), None
    if address := request["address"]:
        port = lifeline.offer(address, job, request["lost_after"], monitor.give_up)
    if request["health"]:
        monitor.watch_health()
    _send({"watching": job, "port": port})
    return monitor


def main() -> None:
    # Slurm sends a job's warning signal to every step. It is meant for the ranks.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    responder = Responder()
    monitor = None
    for line in sys.stdin.buffer:
        match request := protocol.decode(line) or {}:
            case {"watch": job}:
                responder.close()
                monitor = _watch(job, request)
            case {"stop": _} if monitor:
                monitor.mark_as_stopping()
                _send({"stopping": True})
            case {"signal": number} if monitor:
                monitor.pass_on(number)
            case {"confirm": ranks} if monitor:
                _send({"confirmed": monitor.have_succeeded(ranks)})
            case {"finish": status}:
                if monitor:
                    monitor.finish(status)
                monitor = None
                _send({"finished": status})
            case _ if answer := responder.answer(request) or inventory.answer(request, _send):
                _send(answer)
    if monitor:
        monitor.give_up()
