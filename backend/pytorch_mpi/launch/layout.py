"""Where the ranks of a job run, and over which network."""

from dataclasses import dataclass

from pytorch_mpi.findings import Finding
from pytorch_mpi.launch import consistency, network
from pytorch_mpi.launch.network import Network
from pytorch_mpi.launch.survey import Node


@dataclass(frozen=True)
class NetworkOptions:
    """The user's choices. None leaves each to us."""

    network: str | None = None
    transport: str | None = None


@dataclass(frozen=True)
class Layout:
    launcher: Node
    # How many ranks each node runs, in rank order.
    ranks: dict[Node, int]
    # Between the ranks.
    network: Network
    # Between mpirun and its daemons. It differs where the launcher runs no rank.
    control_network: Network
    transport: str
    # With a fault among these, the layout cannot run.
    findings: list[Finding]

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys([*self.ranks, self.launcher]))


def make(launcher: Node, ranks: dict[Node, int], network_options: NetworkOptions) -> Layout:
    everyone = list(dict.fromkeys([*ranks, launcher]))
    data = control = network.choose(list(ranks), network_options.network)
    findings = [*consistency.compare_hostnames(everyone), *data.findings]
    if data.network and launcher not in ranks:
        control = network.choose(everyone)
        findings += [] if control.network else control.findings
    transport = network_options.transport or ("ucx" if network.has_roce(data.network) else "tcp")
    return Layout(launcher, ranks, data.network, control.network, transport, findings)
