"""Which of the hosts' links should carry a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from pytorch_mpi.cluster.node import Node
from pytorch_mpi.cluster.records import Interface
from pytorch_mpi.planning import networks

Ends = dict[Node, Interface]

# Open MPI deals our fragments out evenly, so a second link of half the rate would gain nothing.
_COMPARABLE = 0.6
# In Mb/s. Above this, a measurement shows the processor's limit and not the link's.
_MEASURABLE = 4000


@dataclass(frozen=True)
class Link:
    """A subnet: a cable between two nodes, or a switch."""

    ends: Ends
    # In Mb/s.
    measured: float | None = None

    @property
    def has_roce(self) -> bool:
        return all(end.roce_port for end in self.ends.values())

    @property
    def is_routed(self) -> bool:
        return len({end.subnet for end in self.ends.values()}) > 1

    @property
    def rate(self) -> float:
        """What its ports declare, unless it falls far short, as through a slower switch."""
        declared = min(end.speed for end in self.ends.values())
        if self.measured is None or 0 < min(declared, _MEASURABLE) <= 2 * self.measured:
            return declared
        return min(self.measured, _MEASURABLE)

    @property
    def kind(self) -> tuple[int, ...]:
        return networks.score(self.ends.values())[:2]

    def overlaps(self, other: "Link") -> bool:
        """`other` must reach all of its nodes."""
        pairs = ((end, other.ends[node]) for node, end in self.ends.items())
        return any(
            two.name.partition(":")[0] == one.name or one.subnet == two.subnet for one, two in pairs
        )

    def is_faster_than(self, other: "Link") -> bool:
        return _COMPARABLE * self.rate > other.rate

    def beats(self, other: "Link") -> bool:
        return self.is_faster_than(other) if self.kind == other.kind else self.kind > other.kind


def find(nodes: Sequence[Node], wanted: str | None = None) -> list[Link]:
    """Return every subnet that two or more of the nodes are on."""
    usable = networks.usable({node: node.machine.interfaces for node in nodes}, wanted)
    first = {node: [each for each in own if each.is_first] for node, own in usable.items()}
    return [Link(ends) for ends in networks.subnets(first) if len(ends) > 1]


def joined_pairs(links: Sequence[Link]) -> set[frozenset[Node]]:
    return {frozenset(pair) for link in links for pair in combinations(link.ends, 2)}


def join_every_pair(links: Sequence[Link], nodes: int) -> bool:
    return len(joined_pairs(links)) == nodes * (nodes - 1) // 2


def connect_all(links: Sequence[Link], nodes: int) -> bool:
    """Whether they lead from each node to every other, if only through further nodes."""
    parts: list[set[Node]] = []
    for link in links:
        joined = set(link.ends).union(*(part for part in parts if not part.isdisjoint(link.ends)))
        parts = [joined, *(part for part in parts if part.isdisjoint(joined))]
    return any(len(part) == nodes for part in parts)


def select(links: Sequence[Link], nodes: int) -> list[Link]:
    """Return the best links that reach all nodes, or the best cables that connect them.

    One of `links` must reach all. Relaying costs time, so cables that need it must be better.
    """
    ranked = sorted(links, key=lambda link: (link.kind, link.rate), reverse=True)
    shared = [link for link in ranked if len(link.ends) == nodes]
    cables = [link for link in ranked if len(link.ends) < nodes and not shared[0].beats(link)]
    # Beside cables, MPI joins only interfaces of one subnet, and with relays it needs the network.
    may_relay = not any(link.is_routed for link in shared)
    for weakest in cables:
        mesh = [link for link in cables if not weakest.beats(link)]
        is_better = weakest.beats(shared[0]) and not any(
            each.is_faster_than(weakest) for each in shared
        )
        if (may_relay and is_better and connect_all(mesh, nodes)) or join_every_pair(mesh, nodes):
            return mesh
    return [link for link in shared if not shared[0].beats(link)]
