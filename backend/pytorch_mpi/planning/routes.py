"""The variables that tell a rank's libraries which interfaces to use.

The user's own stay, but UCX_TLS gains TCP where some hosts have no cable.
"""

from collections.abc import Collection, Mapping, Sequence

from pytorch_mpi.agent.features import SAME_SUBNET_SETTING
from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import LOOPBACK, Interface

TCP_INTERFACES = "OMPI_MCA_btl_tcp_if_include"
# Open MPI sends short messages only by the links with the lowest, which is 100 by default.
_LAST_RESORT_LATENCY = 100_000


def for_other_backends(own: Interface, given: Collection[str]) -> dict[str, str]:
    """They would take the address of the host's name, which on Ubuntu is 127.0.1.1."""
    chosen = {"GLOO_SOCKET_IFNAME": own.name, "NCCL_SOCKET_IFNAME": f"={own.name}"}
    return {name: value for name, value in chosen.items() if name not in given}


def for_mpi(
    own: Interface,
    found: Sequence[Interface],
    infiniband_ports: Sequence[str],
    wanted: Collection[str],
    given: Mapping[str, str],
) -> dict[str, str]:
    """`own` is on the job's network. `wanted` is as in protocol.LINKS_VARIABLE."""
    links = [each for each in found if each.address in wanted] or [own]
    devices = [own.roce_port or own.name]
    if protocol.INFINIBAND in wanted:
        devices = list(infiniband_ports)
    elif all(link.roce_port for link in links):
        devices = [link.roce_port for link in links if link.roce_port]

    chosen = {}
    if own not in links:
        chosen[protocol.CABLES_VARIABLE] = ",".join(link.subnet for link in links)
    if protocol.RELAYED in wanted:
        # MPI's own messages need a way between any two hosts. Neighbours must keep off it.
        links, devices = [*links, own], list(dict.fromkeys([*devices, own.name]))
        chosen[f"OMPI_MCA_btl_tcp_latency_{own.name}"] = str(_LAST_RESORT_LATENCY)
        chosen[f"OMPI_MCA_btl_tcp_bandwidth_{own.name}"] = "1"
    if not {TCP_INTERFACES, "OMPI_MCA_btl_tcp_if_exclude"}.intersection(given):
        # A name means the first address, and Open MPI's mask for /32 overflows.
        words = (link.name if link.is_first else f"{link.address}/31" for link in links)
        chosen[TCP_INTERFACES] = ",".join(words)
        if len(links) > 1:
            chosen[f"OMPI_MCA_{SAME_SUBNET_SETTING}"] = "1"
    if "UCX_NET_DEVICES" not in given and own != LOOPBACK:
        chosen["UCX_NET_DEVICES"] = ",".join(devices)
        if len(devices) > 1:
            # Otherwise UCX may pair the ends of different cables.
            chosen["UCX_IB_ROCE_LOCAL_SUBNET"] = "y"
    chosen = {name: value for name, value in chosen.items() if name not in given}
    if protocol.RELAYED in wanted and given.get("UCX_TLS"):
        chosen["UCX_TLS"] = _allowing_tcp(given["UCX_TLS"])
    return chosen


def _allowing_tcp(transports: str) -> str:
    """Without it, UCX cannot join hosts that have no cable. A caret begins a list to leave out."""
    names = transports.removeprefix("^").split(",")
    if not transports.startswith("^"):
        return transports if {"all", "tcp"}.intersection(names) else f"{transports},tcp"
    others = ",".join(name for name in names if name != "tcp")
    return f"^{others}" if others else "all"
