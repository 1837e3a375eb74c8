"""Measures every link between the hosts, and judges the job's choice among them."""

from dataclasses import replace
from itertools import combinations

from pytorch_mpi.cluster.node import Node
from pytorch_mpi.findings import Finding, Report
from pytorch_mpi.jobs import trials
from pytorch_mpi.planning import links
from pytorch_mpi.planning.layout import Layout
from pytorch_mpi.planning.links import Link

_SECONDS_TO_MEASURE = 0.3


def check_all(report: Report, layout: Layout) -> None:
    used = [link.ends for link in layout.links]
    others = [link for link in links.find(list(layout.ranks)) if link.ends not in used]
    faults = trials.try_ports([link.ends for link in others])
    use = "not used" if layout.uses_infiniband else "used"
    taken = [_measure(report, link, use) for link in layout.links]
    spare = []
    for link, own in zip(others, faults, strict=True):
        if own:
            for node, end in link.ends.items():
                report.observe(node.name, "link", f"{end.name} {end.address}, does not connect")
        else:
            spare.append(_measure(report, link, "not used"))
    if cabling := describe_cabling([*taken, *spare], list(layout.ranks)):
        report.observe(next(iter(layout.ranks)).name, "cabling", cabling)
    for node in layout.ranks:
        for port in node.machine.infiniband_ports:
            use = "used" if layout.uses_infiniband else "not used"
            report.observe(node.name, "link", f"{port}, InfiniBand, {use}")
    if not layout.uses_infiniband and (finding := _judge(taken, spare, len(layout.ranks))):
        report.findings.append(finding)


def describe_cabling(working: list[Link], nodes: list[Node]) -> str | None:
    """A cable is any link that reaches only some of the nodes."""
    cables = [link for link in working if len(link.ends) < len(nodes)]
    joined = links.joined_pairs(cables)
    pairs = [pair for pair in combinations(nodes, 2) if frozenset(pair) in joined]
    neighbours = {node: [n for n in nodes if frozenset((node, n)) in joined] for node in nodes}
    if not links.connect_all(cables, len(nodes)) or max(map(len, neighbours.values())) > 2:
        return ", ".join(f"{one.name} - {other.name}" for one, other in pairs) or None
    # A line begins at one of its ends.
    walk = [min(nodes, key=lambda node: len(neighbours[node]))]
    while len(walk) < len(nodes):
        walk.append(next(node for node in neighbours[walk[-1]] if node not in walk))
    shape, walk = ("ring", [*walk, walk[0]]) if len(pairs) == len(nodes) else ("line", walk)
    return f"a {shape}, {' - '.join(node.name for node in walk)}"


def _judge(taken: list[Link], spare: list[Link], nodes: int) -> Finding | None:
    """Warn if a link that the job leaves idle is clearly faster than one that it takes."""
    slowest = min(taken, key=lambda link: link.rate)
    better = [link for link in spare if link.is_faster_than(slowest)]
    if not better:
        return None
    best = max(better, key=lambda link: (len(link.ends), link.rate))
    node, end = next(iter(best.ends.items()))
    if len(best.ends) == nodes:
        remedy = f"Choose it with --network {end.subnet}."
    elif links.connect_all(better, nodes):
        remedy = (
            "Leave out --network, --transport and your variables for MPI's transport or devices, "
            "and use mpiforge's Open MPI on every host."
        )
    else:
        remedy = "Cable all the hosts, as in a ring, or join them through a switch."
    subnet = next(iter(slowest.ends.values())).subnet
    cause = (
        f"a job would take {subnet} at {slowest.rate:,.0f} Mb/s, "
        f"although {end.name} on {end.subnet} carries {best.rate:,.0f}"
    )
    return Finding(node.name, "link", cause, remedy, "warning")


def _measure(report: Report, link: Link, use: str) -> Link:
    order = list(link.ends)
    # In two turns, so that at most one node sends while it receives.
    rates = trials.measure(link, order[::2], _SECONDS_TO_MEASURE)
    rates |= trials.measure(link, order[1::2], _SECONDS_TO_MEASURE)
    for index, (node, end) in enumerate(link.ends.items()):
        rate = f"{rates[node]:,.0f} Mb/s over TCP from {order[index - 1].name}"
        roce = f", RoCE port {end.roce_port}" if end.roce_port else ""
        report.observe(node.name, "link", f"{end.name} {end.address}{roce}, {rate}, {use}")
    return replace(link, measured=min(rates.values()))
