"""Starts an agent on every node, in parallel, and collects what each says."""

import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pytorch_mpi.errors import CommandError, InputError
from pytorch_mpi.findings import Finding
from pytorch_mpi.hosts import Host
from pytorch_mpi.hosts.host import is_ipv6
from pytorch_mpi.launch import connection_errors, interfaces, ports, protocol
from pytorch_mpi.launch.connection import Connection, close_all
from pytorch_mpi.launch.machine import OWN_CODE, Machine
from pytorch_mpi.launch.protocol import Message

# Each takes two of the usual 1,024 file descriptors, and mpirun needs its own.
MAX_NODES = 256
_RESOLVE_SECONDS = 2
_ANSWER_SECONDS = 3 * ports.CONNECT_SECONDS
_WORKING_SECONDS = 60


@dataclass(frozen=True, eq=False)
class Node:
    host: Host
    connection: Connection
    machine: Machine
    # Listening until the job starts. The first becomes MASTER_PORT.
    ports: list[int]

    @property
    def name(self) -> str:
        return self.host.name

    def has_release_of(self, other: "Node") -> bool:
        return self.machine.builds.get(OWN_CODE) == other.machine.builds.get(OWN_CODE)

    def lost(self) -> CommandError:
        return CommandError(
            f"{self.name} stopped answering", "Check its power and its link, and try again."
        )


@dataclass(frozen=True)
class Survey:
    # This machine. It is one of `nodes` if the hosts include it.
    launcher: Node
    # The hosts that answered, in their order.
    nodes: list[Node]
    faults: list[Finding]


@contextmanager
def take(
    hosts: Sequence[Host], folder: str, script: str | None, timeout: float
) -> Iterator[Survey]:
    """Without hosts, survey this machine. The agents stay until the block ends."""
    _require_usable(hosts)
    deadline = time.monotonic() + timeout
    itself = Host(socket.gethostname())
    hosts = hosts or [itself]
    # Recognised beforehand, so that no machine needs an ssh key for itself.
    local = _find_this_machine(hosts)
    connections = {local or itself: Connection(None)}
    try:
        for host in hosts:
            if host not in connections:
                connections[host] = Connection(host)
        for connection in connections.values():
            connection.send({"describe": [folder, script]})
        answers = {host: _await(host, each, deadline) for host, each in connections.items()}
        yield _assemble(answers[local or itself], [answers[host] for host in hosts])
    finally:
        close_all(connections.values())


def without_this_machine(hosts: Sequence[Host]) -> list[Host]:
    _require_usable(hosts)
    local = _find_this_machine(hosts)
    return [host for host in hosts if host != local]


def ask(
    requests: Mapping[Node, Message], on_working: Callable[[Node], None] | None = None
) -> dict[Node, Message]:
    """Have these nodes' agents answer, all at once.

    `on_working` is for long work, during which an agent says now and then that it is still at it.
    """
    for node, request in requests.items():
        node.connection.send(request)
    deadline = time.monotonic() + (_WORKING_SECONDS if on_working else _ANSWER_SECONDS)
    answers = {}
    for node in requests:
        while (answer := node.connection.receive(deadline)) and on_working and "working" in answer:
            deadline = time.monotonic() + _WORKING_SECONDS
            on_working(node)
        if answer is None:
            raise node.lost()
        answers[node] = answer
    return answers


def resolve(names: Sequence[str]) -> dict[str, str]:
    """Return the IPv4 addresses that are known within moments. A dead name server is no fault."""
    addresses = {}

    def look_up(name: str) -> None:
        with suppress(OSError, UnicodeError):
            addresses[name] = socket.gethostbyname(name)

    # A ThreadPoolExecutor would wait at exit for a look-up that hangs.
    threads = [threading.Thread(target=look_up, args=[name], daemon=True) for name in names]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _RESOLVE_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(addresses)


def _require_usable(hosts: Sequence[Host]) -> None:
    if len(hosts) > MAX_NODES:
        raise InputError(
            f"{len(hosts):,} hosts are listed, and this command handles {MAX_NODES}",
            "Use mpirun or `srun --mpi=pmix` directly.",
        )
    for host in hosts:
        if is_ipv6(host.name):
            raise InputError(
                f"{host.name} is an IPv6 address, and jobs run over IPv4",
                "List the host by its name or its IPv4 address.",
            )


def _find_this_machine(hosts: Sequence[Host]) -> Host | None:
    own_name = socket.gethostname().lower()
    own_names = (own_name, own_name.partition(".")[0], "localhost")
    own_addresses = {interface.address for interface in interfaces.find()}
    addresses = resolve([host.name for host in hosts if host.name.lower() not in own_names])

    def is_this_machine(host: Host) -> bool:
        address = addresses.get(host.name, "")
        return host.name.lower() in own_names or address in own_addresses or address[:4] == "127."

    found = list(filter(is_this_machine, hosts))
    if len(found) > 1:
        raise _listed_twice(*found[:2])
    return found[0] if found else None


def _listed_twice(first: Host, second: Host) -> InputError:
    return InputError(
        f"{first.name} and {second.name} are the same machine",
        f"List it once, as in `{first.name} slots=2`.",
    )


def _await(host: Host, connection: Connection, deadline: float) -> Node | Finding:
    answer = connection.receive(deadline)
    if answer is None:
        return connection_errors.explain(
            host, connection.exit_status, list(connection.other_output)
        )
    if answer.get("protocol") != protocol.VERSION:
        return Finding(
            host.name,
            "builds",
            "it has another release of pytorch-mpi, which cannot run this one's jobs",
            f"Run `pytorch-mpi sync --environment`, or install this release in {sys.prefix} there.",
        )
    return Node(host, connection, Machine.from_json(answer["machine"]), answer["ports"])


def _assemble(launcher: Node | Finding, answers: list[Node | Finding]) -> Survey:
    if isinstance(launcher, Finding):
        raise launcher.as_error()
    nodes: dict[str, Node] = {}
    for node in (answer for answer in answers if isinstance(answer, Node)):
        if (first := nodes.setdefault(node.machine.identity, node)) is not node:
            raise _listed_twice(first.host, node.host)
    faults = [answer for answer in answers if isinstance(answer, Finding)]
    # A name from ssh's or Slurm's configuration may turn out to be this machine.
    return Survey(nodes.get(launcher.machine.identity, launcher), list(nodes.values()), faults)
