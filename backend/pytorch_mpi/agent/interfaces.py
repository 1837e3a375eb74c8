"""This host's IPv4 interfaces and RDMA ports."""

import array
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytorch_mpi.agent.sysfs import read_setting
from pytorch_mpi.cluster.records import LOOPBACK, Interface
from pytorch_mpi.errors import CommandError

# See netdevice(7).
_SIOCGIFCONF, _SIOCGIFFLAGS, _SIOCGIFNETMASK = 0x8912, 0x8913, 0x891B
_IFF_UP, _IFF_LOOPBACK, _IFF_RUNNING = 0x1, 0x8, 0x40
_NAME, _FLAGS, _ADDRESS, _IFREQ_BYTES = slice(16), slice(16, 18), slice(20, 24), 40


def find() -> list[Interface]:
    """Return those that are up and have a link, without loopback."""
    roce_ports = {interface: name for name, interface in find_rdma_ports().items()}
    found, first = [], dict[str, object]()
    for name, address in _addresses():
        # An address may have a label, such as eth0:1.
        device = name.partition(":")[0]
        speed = read_setting(Path("/sys/class/net", device, "speed"))
        rate = int(speed) if speed.isdecimal() else 0
        is_wireless = Path("/sys/class/net", device, "wireless").exists()
        is_first = first.setdefault(device, address) == address
        ip, subnet = str(address.ip), str(address.network)
        found.append(Interface(name, ip, subnet, rate, is_wireless, roce_ports.get(name), is_first))
    return found


def find_one(*addresses: str) -> Interface:
    """Hosts name their interfaces differently, so each finds its own by its address."""
    for interface in (*find(), LOOPBACK):
        if interface.address in addresses:
            return interface
    raise CommandError(f"{socket.gethostname()} has lost its address", "Start the job again.")


def find_rdma_ports(root: Path = Path("/")) -> dict[str, str | None]:
    """Return each active one's Ethernet interface, or None for InfiniBand, by UCX's name for it."""
    found = {}
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        # A container sees its host's /sys, also where it was not given the devices.
        files = (each.name for each in port.parents[1].glob("device/*_verbs/uverbs*"))
        may_open = all(os.access(root / "dev/infiniband" / n, os.R_OK | os.W_OK) for n in files)
        if may_open and read_setting(port / "state").endswith(": ACTIVE"):
            is_roce = read_setting(port / "link_layer") != "InfiniBand"
            interface = read_setting(port / "gid_attrs/ndevs/0") if is_roce else None
            found[f"{port.parents[1].name}:{port.name}"] = interface
    return found


def find_infiniband(root: Path = Path("/")) -> list[str]:
    return [name for name, interface in find_rdma_ports(root).items() if interface is None]


def _addresses() -> Iterator[tuple[str, ipaddress.IPv4Interface]]:
    listing = array.array("B", bytes(4096 * _IFREQ_BYTES))
    with socket.socket() as kernel:
        asked = struct.pack("iP", len(listing), listing.buffer_info()[0])
        filled, _ = struct.unpack("iP", fcntl.ioctl(kernel, _SIOCGIFCONF, asked))
        for start in range(0, filled, _IFREQ_BYTES):
            entry = listing[start : start + _IFREQ_BYTES].tobytes()
            with suppress(OSError):  # It may have gone meanwhile.
                (flags,) = struct.unpack("H", fcntl.ioctl(kernel, _SIOCGIFFLAGS, entry)[_FLAGS])
                mask = socket.inet_ntoa(fcntl.ioctl(kernel, _SIOCGIFNETMASK, entry)[_ADDRESS])
                if flags & (_IFF_UP | _IFF_RUNNING | _IFF_LOOPBACK) == _IFF_UP | _IFF_RUNNING:
                    name = os.fsdecode(entry[_NAME].rstrip(b"\0"))
                    yield name, ipaddress.IPv4Interface((entry[_ADDRESS], mask))
