"""The RDMA ports that this machine can use."""

import os
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.launch.kernel import read_setting


class Port(NamedTuple):
    # As UCX names it, such as rocep1s0f0:1.
    name: str
    # Otherwise it is RoCE.
    is_infiniband: bool
    # The Ethernet interface of a RoCE port. InfiniBand needs none.
    interface: str


def find(root: Path = Path("/")) -> list[Port]:
    """Return those that are active."""
    return [
        Port(
            f"{port.parents[1].name}:{port.name}",
            read_setting(port / "link_layer") == "InfiniBand",
            read_setting(port / "gid_attrs/ndevs/0"),
        )
        for port in sorted(root.glob("sys/class/infiniband/*/ports/*"))
        if read_setting(port / "state").endswith(": ACTIVE") and _may_open(port.parents[1], root)
    ]


def find_infiniband(root: Path = Path("/")) -> list[str]:
    return [port.name for port in find(root) if port.is_infiniband]


def _may_open(device: Path, root: Path) -> bool:
    """A container sees its host's /sys, also where it was not given the devices."""
    files = (root / "dev/infiniband" / each.name for each in device.glob("device/*_verbs/uverbs*"))
    return all(os.access(file, os.R_OK | os.W_OK) for file in files)
