"""Finds the workers' machines, and lays the job out on them as `pytorch-mpi run` does.

The lowest rank on each machine is its *leader*. It starts an agent, and relays rank 0's calls.
"""

import os
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_mpi import settings
from pytorch_mpi.agent import machine, monitor
from pytorch_mpi.cluster import protocol, variables
from pytorch_mpi.cluster.connection import Connection
from pytorch_mpi.cluster.host import Host, checked_name, checked_number
from pytorch_mpi.cluster.node import Node, ask
from pytorch_mpi.cluster.records import SHARED_MEMORY, Answer, Call, Endpoint, Plan
from pytorch_mpi.findings import Finding, has_faults, sanitize
from pytorch_mpi.jobs import supervision, survey, trials
from pytorch_mpi.planning import command_line
from pytorch_mpi.planning.layout import NetworkOptions
from pytorch_mpi.workers.rendezvous import MalformedError, Rendezvous, checked

_LOST_AFTER = "PYTORCH_MPI_LOST_AFTER"
_ADDRESS = r"\d{1,3}(\.\d{1,3}){3}"
_MOST_ENDPOINTS = 1000
_LEAD = "lead"


class Agent(NamedTuple):
    connection: Connection
    node: Node


@dataclass
class _Relay:
    """Rank 0's line to the agent of another leader."""

    here: Rendezvous
    leader: int

    def send(self, call: Call[Any]) -> None:
        self.here.send(self.leader, call)

    def receive(self, deadline: float) -> Any:
        return self.here.receive(self.leader)


def agree(here: Rendezvous, stack: ExitStack) -> tuple[Plan, Agent | None]:
    """A leader gets an agent, which ends when all copies of its stdin are closed."""
    # Containers that share a network need not share their files.
    places = here.gather(f"{machine.identity()} {Path(SHARED_MEMORY).stat().st_dev}")
    agent = None
    try:
        if here.rank == 0:
            message, agent = _decide(here, places, stack)
            for rank in range(1, here.size):
                here.send(rank, message)
        elif (message := here.receive(0)) == _LEAD:
            agent = _start_agent(here, stack)
            here.send(0, agent.node.machine)
            while isinstance(message := here.receive(0), Call):
                (value,) = ask({agent.node: checked_call(message)}).values()
                here.send(0, Answer(message.name, value))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MalformedError from error
    return checked_plan(message, here.size), agent


def checked_call(call: Call[Any]) -> Call[Any]:
    """An agent trusts its caller, and would read any file or run any program."""
    match call.name, call.arguments:
        case "has", [str()]:
            addresses = []
        case "listen", [[*addresses], int()]:
            pass
        case "try_ports", [[*endpoints]] if len(endpoints) <= _MOST_ENDPOINTS:
            addresses = [endpoint.address for endpoint in endpoints]
        case "measure", [Endpoint(address), float(seconds)] if 0 < seconds < 1:
            addresses = [address]
        case "offer_lifeline", [address, int(), str(peer)]:
            addresses = [address]
            checked_name(peer)
        case _:
            raise MalformedError
    for address in addresses:
        checked(address, _ADDRESS)
    return call


def checked_plan(plan: object, size: int) -> Plan:
    match plan:
        case Plan([*addresses], "tcp" | "ucx", [*links], [*_]) if len(addresses) == size:
            words = (protocol.INFINIBAND, protocol.RELAYED)
            for each in [*addresses, *(link for link in links if link not in words)]:
                checked(each, _ADDRESS)
            return plan
    raise MalformedError


def _start_agent(here: Rendezvous, stack: ExitStack) -> Agent:
    connection = Connection(None, machine.describe("/", None), stderr=None)
    stack.enter_context(connection.stdin)
    now = time.monotonic()
    node = survey.greet(Host(socket.gethostname()), connection, now, here.deadline - now)
    if isinstance(node, Finding):
        raise node.as_error()
    return Agent(connection, node)


def _decide(here: Rendezvous, places: list[str], stack: ExitStack) -> tuple[Plan, Agent]:
    leaders = [places.index(place) for place in dict.fromkeys(places)]
    for leader in leaders[1:]:
        here.send(leader, _LEAD)
    agent = _start_agent(here, stack)
    nodes = {places[0]: agent.node}
    for leader in leaders[1:]:
        described = here.receive(leader)
        nodes[places[leader]] = Node(Host(described.hostname), _Relay(here, leader), described)

    counts = dict(Counter(nodes[place] for place in places))
    options = NetworkOptions(settings.network(), None, variables.set_the_route({}))
    chosen = trials.lay_out(agent.node, counts, options)
    for finding in chosen.findings:
        text = sanitize(f"{finding.host}: {finding.cause}. {finding.remedy}")
        text = text.replace("--network", settings.NETWORK)
        if has_faults([finding]):
            raise RuntimeError(text)
        sys.stderr.write(f"pytorch-mpi: warning: {text}\n")

    given = os.environ.get(_LOST_AFTER) or str(protocol.LOST_AFTER_SECONDS)
    seconds = checked_number(given, f"value for {_LOST_AFTER}", protocol.LEAST_LOST_AFTER_SECONDS)
    for node, endpoint in supervision.offer_lifelines(chosen, seconds).items():
        ask({agent.node: monitor.take_lifeline(endpoint, seconds, sanitize(node.name))})
    own = {node: end.address for node, end in chosen.network.items()}
    in_memory = [own[node] for node in counts if command_line.has_shared_memory(node, counts[node])]
    addresses = [own[nodes[place]] for place in places]
    return Plan(addresses, chosen.transport, chosen.further_links, in_memory), agent
