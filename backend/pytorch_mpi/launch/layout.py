"""Where the ranks of a job run, and over which network."""

from dataclasses import dataclass

from pytorch_mpi.findings import Finding
from pytorch_mpi.launch import consistency, link_trials, network, protocol
from pytorch_mpi.launch.links import Link
from pytorch_mpi.launch.network import Network
from pytorch_mpi.launch.survey import Node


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
    network: Network
    # What carries MPI between the ranks, unless InfiniBand does. Empty on one node.
    links: list[Link]
    uses_infiniband: bool
    # Between mpirun and its daemons. It differs where the launcher runs no rank.
    control_network: Network
    transport: str
    # With a fault among these, the layout cannot run.
    findings: list[Finding]

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys([*self.ranks, self.launcher]))

    @property
    def further_links(self) -> list[str]:
        """As in protocol.LINKS_VARIABLE."""
        if self.uses_infiniband:
            return [protocol.INFINIBAND]
        several = self.links if len(self.links) > 1 else []
        return [end.address for link in several for end in link.ends.values()]


def make(launcher: Node, ranks: dict[Node, int], network_options: NetworkOptions) -> Layout:
    nodes, everyone = list(ranks), list(dict.fromkeys([*ranks, launcher]))
    common = control = network.choose(nodes, network_options.network)
    findings = [*consistency.compare_hostnames(everyone), *common.findings]
    if common.network and launcher not in ranks:
        control = network.choose(everyone)
        findings += [] if control.network else control.findings

    if not common.network or len(nodes) == 1:
        transport = network_options.transport or "tcp"
        return Layout(
            launcher, ranks, common.network, [], False, control.network, transport, findings
        )

    known = Link(dict(zip(nodes, common.network, strict=True)))
    if network_options.is_set_by_hand or not all(map(launcher.has_release_of, everyone)):
        choice = link_trials.take_only(known, network_options.transport)
    else:
        choice = link_trials.choose(
            known, common.rejected, network_options.network, network_options.transport
        )
    shared = [tuple(link.ends.values()) for link in choice.links if len(link.ends) == len(nodes)]
    return Layout(
        launcher,
        ranks,
        shared[0] if shared and common.network not in shared else common.network,
        choice.links,
        choice.uses_infiniband,
        control.network,
        choice.transport,
        findings + choice.findings,
    )
