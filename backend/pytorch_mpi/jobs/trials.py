"""Tries and measures the hosts' links, and lays a job out on the best that work."""

from collections.abc import Sequence
from dataclasses import replace

from pytorch_mpi.agent import features, probes
from pytorch_mpi.cluster.node import Node, ask
from pytorch_mpi.cluster.records import LOOPBACK, Endpoint, Interface
from pytorch_mpi.findings import Finding
from pytorch_mpi.jobs import consistency
from pytorch_mpi.planning import links, networks
from pytorch_mpi.planning.layout import Layout, NetworkOptions
from pytorch_mpi.planning.links import Ends, Link

# The node that tried, the port, and the error.
_Failure = tuple[str, int, str]

# Each node tries the next ones in a ring, which up to 16 nodes means all.
_MAX_PEERS = 15
_SECONDS_TO_MEASURE = 0.05


def lay_out(launcher: Node, ranks: dict[Node, int], options: NetworkOptions) -> Layout:
    nodes, everyone = list(ranks), list(dict.fromkeys([*ranks, launcher]))
    network, findings, rejected = _choose_network(nodes, options.network)
    control, findings = network, [*consistency.compare_hostnames(everyone), *findings]
    if network and launcher not in ranks:
        control, of_control, _ = _choose_network(everyone, options.network)
        if options.network and not control:
            control, of_control, _ = _choose_network(everyone, None)
        findings += [] if control else of_control
    transport = options.transport or "tcp"
    plain = Layout(launcher, ranks, network, [], False, control, transport, findings)
    if not network or len(nodes) == 1:
        return plain
    if options.is_set_by_hand:
        transport = options.transport or ("ucx" if Link(network).has_roce else "tcp")
        return replace(plain, links=[Link(network)], transport=transport)
    return _add_links(plain, rejected, options)


def _add_links(plain: Layout, rejected: Sequence[Ends], options: NetworkOptions) -> Layout:
    known, nodes = Link(plain.network), list(plain.ranks)
    wanted, transport = options.network, options.transport
    others = [
        link
        for link in links.find(nodes, wanted)
        if not (known.beats(link) or link.overlaps(known) or link.ends in rejected)
        # UCX's TCP would try to connect interfaces of different subnets.
        and (link.has_roce or transport != "ucx")
    ]
    # Linux names the interfaces of IP over InfiniBand ib0, ibp1s0 and so on.
    allows_infiniband = not wanted or all(end.name.startswith("ib") for end in known.ends.values())
    has_infiniband = allows_infiniband and all(node.machine.infiniband_ports for node in nodes)
    has_rdma = has_infiniband or any(link.has_roce for link in (known, *others))
    if has_rdma and not transport and find_lacking(nodes, features.RDMA):
        transport = "tcp"

    cables = [link for link in others if len(link.ends) < len(nodes)]
    # InfiniBand reaches all, and so is better than cables that need relays.
    suffice = links.join_every_pair if has_infiniband and transport != "tcp" else links.connect_all
    if not (suffice(cables, len(nodes)) and _can_use(cables, nodes, transport)):
        others = [link for link in others if link not in cables]
    faults = try_ports([link.ends for link in others])
    working = [known, *(link for link, own in zip(others, faults, strict=True) if not own)]
    chosen = _select(working, len(nodes))

    has_roce = all(link.has_roce for link in chosen)
    transport = transport or ("ucx" if has_roce or has_infiniband else "tcp")
    shared = [link.ends for link in chosen if len(link.ends) == len(nodes)]
    return replace(
        plain,
        network=shared[0] if shared and plain.network not in shared else plain.network,
        links=chosen,
        uses_infiniband=has_infiniband and not has_roce and transport == "ucx",
        transport=transport,
        findings=[*plain.findings, *(fault.as_warning() for own in faults for fault in own)],
    )


def measure(link: Link, receivers: Sequence[Node], seconds: float) -> dict[Node, float]:
    """Return the Mb/s that each gets, all at once, from the node before it on the link."""
    ports = _listen_in_ring(link)
    return ask({node: probes.measure(ports[node], seconds) for node in receivers})


def time_round_trips(link: Link) -> dict[Node, float]:
    """Return the seconds from each to the node before it on the link, and back."""
    return ask({node: probes.time_round_trip(port) for node, port in _listen_in_ring(link).items()})


def _listen_in_ring(link: Link) -> dict[Node, Endpoint]:
    ends, ports = list(link.ends.values()), _listen([link.ends])
    return {node: ports[ends[index - 1].address][-1] for index, node in enumerate(link.ends)}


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
    return takes_ucx or not find_lacking(nodes, features.OUR_BUILD)


def _choose_network(
    nodes: Sequence[Node], wanted: str | None
) -> tuple[Ends, list[Finding], list[Ends]]:
    """Return the best that works, if any, with the findings and the better ones that failed."""
    if len(nodes) == 1:
        return {nodes[0]: LOOPBACK}, [], []
    by_ssh = {address for node in nodes for address in node.machine.ssh_addresses}
    usable = networks.usable({node: node.machine.interfaces for node in nodes}, wanted)
    for node in (node for node in nodes if not usable[node]):
        has = ", ".join(f"{end.name} {end.address}" for end in node.machine.interfaces) or "none"
        cause = (
            f"it has no IPv4 address of its own on {wanted or 'a shared network'} (it has: {has})"
        )
        remedy = "Give every host its own address in one subnet, and name that with --network."
        return {}, [Finding(node.name, "network", cause, remedy)], []
    found = networks.candidates(usable, by_ssh)
    faults_of_best: list[Finding] = []
    for index, ends in enumerate(found):
        if not (faults := _find_second_addresses(ends) or try_ports([ends])[0]):
            return ends, [fault.as_warning() for fault in faults_of_best], found[:index]
        faults_of_best = faults_of_best or faults
    return {}, faults_of_best, found


def find_lacking(nodes: Sequence[Node], feature: str) -> list[Node]:
    answers = ask(dict.fromkeys(nodes, features.has(feature)))
    return [node for node in nodes if not answers[node]]


def _listen(subnets: Sequence[Ends]) -> dict[str, list[Endpoint]]:
    """Return the ports that each of their addresses has opened."""
    addresses: dict[Node, list[str]] = {}
    for ends in subnets:
        for node, end in ends.items():
            addresses.setdefault(node, []).append(end.address)
    opened = ask({n: probes.listen(own, n.machine.master_port) for n, own in addresses.items()})
    return {address: ports for own in opened.values() for address, ports in own.items()}


def try_ports(subnets: Sequence[Ends]) -> list[list[Finding]]:
    """Have the nodes of each send to each other, all at once. Return each one's faults."""
    ports = _listen(subnets)
    attempts: dict[Node, list[tuple[int, Node, Endpoint]]] = {}
    for number, ends in enumerate(subnets):
        nodes = list(ends)
        for index, node in enumerate(nodes):
            peers = [*nodes[index + 1 :], *nodes[:index]][:_MAX_PEERS]
            own = [(number, peer, port) for peer in peers for port in ports[ends[peer].address]]
            attempts.setdefault(node, []).extend(own)
    obstacles = ask({n: probes.try_ports([end for *_, end in own]) for n, own in attempts.items()})
    failures: list[dict[Node, list[_Failure]]] = [{} for _ in subnets]
    for node, own in attempts.items():
        for (number, peer, endpoint), error in zip(own, obstacles[node], strict=True):
            if error:
                failures[number].setdefault(peer, []).append((node.name, endpoint.port, error))
    return [
        [_explain_blocked(node, ends[node], failed[node]) for node in ends if node in failed]
        for ends, failed in zip(subnets, failures, strict=True)
    ]


def _find_second_addresses(ends: Ends) -> list[Finding]:
    second = [node for node, end in ends.items() if not end.is_first]
    return [
        Finding(
            node.name,
            "network",
            f"its Open MPI knows only the first address of {ends[node].name}, and so cannot use "
            f"{ends[node].address}",
            "Make that the interface's first address, or install mpiforge's Open MPI.",
        )
        for node in find_lacking(second, features.OUR_BUILD)
    ]


def _explain_blocked(node: Node, end: Interface, failures: list[_Failure]) -> Finding:
    columns = (dict.fromkeys(map(str, column)) for column in zip(*failures, strict=True))
    sources, numbers, errors = map(", ".join, columns)
    cause = f"TCP port {numbers} of {end.address} is blocked for {sources} ({errors})"
    remedy = (
        "Allow TCP ports from 1024 up between the hosts, as with "
        f"`sudo ufw allow from {end.subnet}` on each"
    )
    if errors == probes.NO_DATA:
        cause = f"{end.name} {end.address} connects, but its large packets do not reach {sources}"
        remedy = (
            "Give the hosts an MTU that the switch can carry, as with "
            f"`sudo ip link set {end.name} mtu 1500`"
        )
    return Finding(node.name, "ports", cause, f"{remedy}, or choose another --network.")
