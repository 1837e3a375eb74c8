"""Finds the subnets that hosts share, and ranks them by what their ports declare."""

import ipaddress
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from pytorch_mpi.cluster.records import Interface

Host = TypeVar("Host")
Hosts = Mapping[Host, Sequence[Interface]]

# These lead to containers, virtual machines or a Jetson's USB port.
_PRIVATE_BRIDGES = ("docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "l4tbr")
_MAX_TRIES = 3


def usable(hosts: Hosts[Host], wanted: str | None) -> dict[Host, list[Interface]]:
    """`wanted` is an interface's name or a subnet."""
    owners = Counter(each.address for own in hosts.values() for each in own)

    def is_usable(interface: Interface) -> bool:
        if owners[interface.address] > 1:
            return False
        if wanted and "/" in wanted:
            return ipaddress.ip_address(interface.address) in ipaddress.ip_network(wanted, False)
        return (
            interface.name == wanted if wanted else not interface.name.startswith(_PRIVATE_BRIDGES)
        )

    return {host: list(filter(is_usable, own)) for host, own in hosts.items()}


def subnets(hosts: Hosts[Host], by_ssh: Collection[str] = ()) -> list[dict[Host, Interface]]:
    """Return each one's ends, best first. `by_ssh` is the addresses that ssh has used."""
    found: dict[str, dict[Host, Interface]] = {}
    for host, own in hosts.items():
        # Linux sends through one interface for each subnet, as where Wi-Fi and a cable lead to it.
        for interface in sorted(own, key=lambda each: score([each], by_ssh), reverse=True):
            found.setdefault(interface.subnet, {}).setdefault(host, interface)
    return sorted(found.values(), key=lambda ends: score(ends.values(), by_ssh), reverse=True)


def candidates(hosts: Hosts[Host], by_ssh: Collection[str] = ()) -> list[dict[Host, Interface]]:
    """Return the best few that reach all."""
    if not all(hosts.values()):
        return []
    shared = [ends for ends in subnets(hosts, by_ssh) if len(ends) == len(hosts)]
    # Hosts in different subnets may still be routed to each other, the way that ssh went.
    routed = {
        host: max(own, key=lambda each: (each.address in by_ssh, score([each])))
        for host, own in hosts.items()
    }
    return [*shared, *[routed] * (routed not in shared)][:_MAX_TRIES]


def score(ends: Collection[Interface], by_ssh: Collection[str] = ()) -> tuple[int, ...]:
    return (
        all(end.roce_port for end in ends),
        not any(end.is_wireless for end in ends),
        min(end.speed for end in ends),
        all(end.is_first for end in ends),
        any(end.address in by_ssh for end in ends),
    )
