"""Chooses the network that the nodes share, and proves that they reach each other on it."""

import ipaddress
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytorch_mpi.findings import Finding
from pytorch_mpi.launch import survey
from pytorch_mpi.launch.interfaces import LOOPBACK, Interface
from pytorch_mpi.launch.machine import Machine
from pytorch_mpi.launch.survey import Node

# One interface for each node, in the nodes' order.
Network = tuple[Interface, ...]
# The node that tried, the port, and the error.
_Failure = tuple[str, int, str]

# These lead to containers, virtual machines or a Jetson's USB port.
_PRIVATE_BRIDGES = ("docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "l4tbr")
_MAX_TRIES = 3
# Each node tries the next ones in a ring, which up to 16 nodes means all.
_MAX_PEERS = 15


class NetworkChoice(NamedTuple):
    # Empty if none works.
    network: Network
    findings: list[Finding]
    # Better ones that did not connect.
    rejected: Sequence[Network] = ()


def choose(nodes: Sequence[Node], wanted: str | None = None) -> NetworkChoice:
    """Return the best network that works. `wanted` is an interface's name or a subnet."""
    if len(nodes) == 1:
        return NetworkChoice((LOOPBACK,), [])
    networks = candidates([node.machine for node in nodes], wanted)
    if not networks:
        return NetworkChoice((), [_explain_none(nodes, wanted)])
    faults_of_best: list[Finding] = []
    for index, network in enumerate(networks[:_MAX_TRIES]):
        (faults,) = try_ports([dict(zip(nodes, network, strict=True))])
        if not faults:
            warnings = [fault.as_warning() for fault in faults_of_best]
            return NetworkChoice(network, warnings, networks[:index])
        faults_of_best = faults_of_best or faults
    return NetworkChoice((), faults_of_best)


def candidates(machines: Sequence[Machine], wanted: str | None = None) -> list[Network]:
    """Return the networks that every machine is on, best first."""
    by_ssh = {address for machine in machines for address in machine.ssh_addresses}
    # Best first, since a board's Wi-Fi and its cable often lead to one subnet.
    usable = [
        sorted(own, key=lambda each: _score((each,), by_ssh), reverse=True)
        for own in usable_interfaces(machines, wanted)
    ]
    picks = [
        [next((each for each in own if each.subnet == first.subnet), None) for own in usable]
        for first in usable[0]
    ]
    # Machines in different subnets may still be routed to each other, the way that ssh went.
    routed = [min(own, key=lambda each: each.address not in by_ssh, default=None) for own in usable]
    shared = [tuple(filter(None, pick)) for pick in picks if all(pick)]
    shared.sort(key=lambda network: _score(network, by_ssh), reverse=True)
    return list(dict.fromkeys([*shared, tuple(filter(None, routed))] if all(routed) else shared))


def usable_interfaces(machines: Sequence[Machine], wanted: str | None) -> list[list[Interface]]:
    owners = Counter(each.address for machine in machines for each in machine.interfaces)

    def is_usable(interface: Interface) -> bool:
        if owners[interface.address] > 1:
            return False
        if wanted is None:
            return not interface.name.startswith(_PRIVATE_BRIDGES)
        if "/" in wanted:
            return ipaddress.ip_address(interface.address) in ipaddress.ip_network(wanted, False)
        return interface.name == wanted

    return [list(filter(is_usable, machine.interfaces)) for machine in machines]


def _score(network: Network, by_ssh: set[str]) -> tuple[int, ...]:
    return (
        all(interface.roce_port for interface in network),
        not any(interface.is_wireless for interface in network),
        min(interface.speed for interface in network),
        any(interface.address in by_ssh for interface in network),
    )


def _explain_none(nodes: Sequence[Node], wanted: str | None) -> Finding:
    usable = usable_interfaces([node.machine for node in nodes], wanted)
    node = next(node for node, own in zip(nodes, usable, strict=True) if not own)
    has = ", ".join(f"{each.name} {each.address}" for each in node.machine.interfaces) or "none"
    return Finding(
        node.name,
        "network",
        f"it has no IPv4 address of its own on {wanted or 'a shared network'} (it has: {has})",
        "Give every host its own address in one subnet, and name that with --network.",
    )


def try_ports(subnets: Sequence[Mapping[Node, Interface]]) -> list[list[Finding]]:
    """Have the nodes of each connect to each other, all at once. Return each one's faults."""
    attempts: dict[Node, list[tuple[int, Node, int]]] = {}
    for number, ends in enumerate(subnets):
        nodes = list(ends)
        for index, node in enumerate(nodes):
            peers = [*nodes[index + 1 :], *nodes[:index]][:_MAX_PEERS]
            own = [(number, peer, port) for peer in peers for port in peer.ports]
            attempts.setdefault(node, []).extend(own)
    answers = survey.ask(
        {
            node: {"connect": [(subnets[number][peer].address, port) for number, peer, port in own]}
            for node, own in attempts.items()
        }
    )
    failures: list[dict[Node, list[_Failure]]] = [{} for _ in subnets]
    for node, own in attempts.items():
        for (number, peer, port), error in zip(own, answers[node]["obstacles"], strict=True):
            if error:
                failures[number].setdefault(peer, []).append((node.name, port, error))
    return [
        [_explain_blocked(node, ends[node], failed[node]) for node in ends if node in failed]
        for ends, failed in zip(subnets, failures, strict=True)
    ]


def _explain_blocked(node: Node, interface: Interface, failures: list[_Failure]) -> Finding:
    sources, numbers, errors = map(_listed, zip(*failures, strict=True))
    return Finding(
        node.name,
        "ports",
        f"TCP port {numbers} of {interface.address} is blocked for {sources} ({errors})",
        "Allow TCP ports from 1024 up between the hosts, as with "
        f"`sudo ufw allow from {interface.subnet}` on each, or choose another --network.",
    )


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, dict.fromkeys(values)))
