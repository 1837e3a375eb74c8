"""Where the ranks of a job run, and over which network."""

from dataclasses import dataclass

from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.node import Node
from pytorch_mpi.findings import Finding
from pytorch_mpi.planning.links import Ends, Link, join_every_pair


@dataclass(frozen=True)
class NetworkOptions:
    """The user's choices. None leaves each to us."""

    network: str | None = None
    transport: str | None = None
    # Whether the user's own variables say how MPI travels. They may not suit further links.
    is_set_by_hand: bool = False


@dataclass(frozen=True)
class Layout:
    launcher: Node
    # How many ranks each node runs, in rank order.
    ranks: dict[Node, int]
    # Between the ranks. Gloo and NCCL need one network that reaches all.
    network: Ends
    # What carries MPI between the ranks, unless InfiniBand does. Empty on one node.
    links: list[Link]
    uses_infiniband: bool
    # Between mpirun and its daemons. It differs where the launcher runs no rank.
    control_network: Ends
    transport: str
    # With a fault among these, the layout cannot run.
    findings: list[Finding]

    @property
    def by_rank(self) -> list[Node]:
        return [node for node, count in self.ranks.items() for _ in range(count)]

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys([*self.ranks, self.launcher]))

    @property
    def needs_relays(self) -> bool:
        return bool(self.links) and not join_every_pair(self.links, len(self.ranks))

    @property
    def further_links(self) -> list[str]:
        """As in protocol.LINKS_VARIABLE."""
        if self.uses_infiniband:
            return [protocol.INFINIBAND]
        several = self.links if len(self.links) > 1 else []
        addresses = [end.address for link in several for end in link.ends.values()]
        return [*addresses, protocol.RELAYED] if self.needs_relays else addresses
