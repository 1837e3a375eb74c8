"""Starts an agent on every node, in parallel, and collects what each says."""

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pytorch_mpi import version
from pytorch_mpi.agent import interfaces, machine
from pytorch_mpi.cluster import connection_errors
from pytorch_mpi.cluster.connection import LOGIN_SECONDS, Connection, close_all, extend_login
from pytorch_mpi.cluster.host import Host, is_ipv6
from pytorch_mpi.cluster.node import Node
from pytorch_mpi.cluster.records import Answer, Event
from pytorch_mpi.errors import InputError
from pytorch_mpi.findings import Finding

# Each takes two of the usual 1,024 file descriptors, and mpirun needs its own.
MAX_NODES = 256
_RESOLVE_SECONDS = 2


@dataclass(frozen=True)
class Survey:
    # This machine. It is one of `nodes` if the hosts include it.
    launcher: Node
    # The hosts that answered, in their order.
    nodes: list[Node]
    faults: list[Finding]


@contextmanager
def take(hosts: Sequence[Host], script: str | None, timeout: float) -> Iterator[Survey]:
    """Without hosts, survey this machine. The agents stay until the block ends."""
    describe = machine.describe(str(Path.cwd()), script)
    itself = Host(socket.gethostname())
    hosts = hosts or [itself]
    # Recognised beforehand, so that no machine needs an ssh key for itself.
    local = _find_this_machine(hosts)
    connections = {local or itself: Connection(None, describe)}
    started = time.monotonic()
    try:
        for host in hosts:
            if host not in connections:
                connections[host] = Connection(host, describe)
        answers = {host: greet(host, each, started, timeout) for host, each in connections.items()}
        yield _assemble(answers[local or itself], [answers[host] for host in hosts])
    finally:
        close_all(connections.values())


def without_this_machine(hosts: Sequence[Host]) -> list[Host]:
    local = _find_this_machine(hosts)
    return [host for host in hosts if host != local]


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


def _find_this_machine(hosts: Sequence[Host]) -> Host | None:
    """It also refuses hosts that no job can use."""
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


def greet(host: Host, connection: Connection, started: float, seconds: float) -> Node | Finding:
    """Wait for the login, for the agent, and for its description of the host."""
    has_logged_in, last = False, started + seconds
    deadline = first = min(last, started + LOGIN_SECONDS)
    while True:
        match message := connection.receive(deadline):
            case Event("login"):
                has_logged_in, deadline = True, last
            case None if deadline == first < last:
                deadline = extend_login(host, last)
            case Event("hello", number) if number != version.AGENT_PROTOCOL:
                return connection_errors.other_release(host)
            case Answer(_, described):
                return Node(host, connection, described)
            case None | Event("closed"):
                status, said = message.number if message else None, list(connection.other_output)
                return connection_errors.explain(host, status, said, has_logged_in)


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
