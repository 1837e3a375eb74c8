"""Measures every link between the hosts, and judges the job's choice among them."""

from dataclasses import replace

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
    for node in layout.ranks:
        for port in node.machine.infiniband_ports:
            use = "used" if layout.uses_infiniband else "not used"
            report.observe(node.name, "link", f"{port}, InfiniBand, {use}")
    if not layout.uses_infiniband and (finding := _judge(taken, spare, len(layout.ranks))):
        report.findings.append(finding)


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
    elif links.join_every_pair(better, nodes):
        remedy = (
            "Leave out --network, --transport and your variables for MPI's transport or devices, "
            "and use mpiforge's Open MPI on every host."
        )
    else:
        remedy = "Cable every host to every other, or join them through a switch."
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
