"""Tries and measures the links that could carry a job, and chooses among those that work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pytorch_mpi.findings import Finding
from pytorch_mpi.launch import features, links, network, survey
from pytorch_mpi.launch.links import Link
from pytorch_mpi.launch.survey import Node

_SECONDS_TO_MEASURE = 0.05


class LinkChoice(NamedTuple):
    links: list[Link]
    # Then the links carry none of MPI's data.
    uses_infiniband: bool
    transport: str
    findings: list[Finding]


def take_only(link: Link, transport: str | None) -> LinkChoice:
    return LinkChoice([link], False, transport or ("ucx" if link.has_roce else "tcp"), [])


def choose(
    known: Link, rejected: Sequence[network.Network], wanted: str | None, transport: str | None
) -> LinkChoice:
    """`known` reaches all the nodes, and works."""
    nodes = list(known.ends)
    others = [
        link
        for link in links.find(nodes, wanted)
        if not (known.beats(link) or link.overlaps(known) or tuple(link.ends.values()) in rejected)
        # UCX's TCP would try to connect interfaces of different subnets.
        and (link.has_roce or transport != "ucx")
    ]
    # Linux names the interfaces of IP over InfiniBand ib0, ibp1s0 and so on.
    allows_infiniband = not wanted or all(end.name.startswith("ib") for end in known.ends.values())
    has_infiniband = allows_infiniband and all(node.machine.infiniband_ports for node in nodes)
    has_rdma = has_infiniband or any(link.has_roce for link in (known, *others))
    if has_rdma and not transport and not _all_have(nodes, features.RDMA):
        transport = "tcp"

    cables = [link for link in others if len(link.ends) < len(nodes)]
    if not (links.join_every_pair(cables, len(nodes)) and _can_use(cables, nodes, transport)):
        others = [link for link in others if link not in cables]
    faults = network.try_ports([link.ends for link in others])
    working = [known, *(link for link, own in zip(others, faults, strict=True) if not own)]
    chosen = _select(working, len(nodes))

    has_roce = all(link.has_roce for link in chosen)
    transport = transport or ("ucx" if has_roce or has_infiniband else "tcp")
    uses_infiniband = has_infiniband and not has_roce and transport == "ucx"
    warnings = [fault.as_warning() for own in faults for fault in own]
    return LinkChoice(chosen, uses_infiniband, transport, warnings)


def measure(link: Link, receivers: Sequence[Node], seconds: float) -> dict[Node, float]:
    """Return the Mb/s that each gets, all at once, from the node before it on the link."""
    order = list(link.ends)
    senders = [order[order.index(node) - 1] for node in receivers]
    offers = survey.ask({node: {"offer": link.ends[node].address} for node in senders})
    requests = {
        receiver: {"measure": [link.ends[sender].address, offers[sender]["port"], seconds]}
        for receiver, sender in zip(receivers, senders, strict=True)
    }
    return {node: answer["rate"] for node, answer in survey.ask(requests).items()}


def _select(working: list[Link], nodes: int) -> list[Link]:
    chosen = links.select(working, nodes)
    if len(working) == 1 or all(link.has_roce for link in chosen):
        return chosen
    sampled = [_sample(link) for link in working]
    # A loser gets a second try, in case a busy host spoilt the first.
    again = [
        _sample(link) if any(each.beats(link) for each in sampled) else link for link in sampled
    ]
    return links.select(again, nodes)


def _sample(link: Link) -> Link:
    (rate,) = measure(link, list(link.ends)[:1], _SECONDS_TO_MEASURE).values()
    return replace(link, measured=max(rate, link.measured or 0))


def _can_use(cables: Sequence[Link], nodes: Sequence[Node], transport: str | None) -> bool:
    """A stock Open MPI's TCP would pair the ends of different cables, and hang."""
    takes_ucx = transport != "tcp" and all(link.has_roce for link in cables)
    return takes_ucx or _all_have(nodes, features.SUBNETS)


def _all_have(nodes: Sequence[Node], feature: str) -> bool:
    answers = survey.ask({node: {"feature": feature} for node in nodes})
    return all(answer["has"] for answer in answers.values())
