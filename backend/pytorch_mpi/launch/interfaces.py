"""This machine's IPv4 interfaces, with the RoCE port behind each."""

import ctypes
import ipaddress
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.launch import rdma
from pytorch_mpi.launch.kernel import read_setting

_IFF_UP, _IFF_LOOPBACK, _IFF_RUNNING = 0x1, 0x8, 0x40


class Interface(NamedTuple):
    name: str
    address: str
    subnet: str
    # In Mb/s, or 0 where the driver does not say.
    speed: int = 0
    is_wireless: bool = False
    # An active port as UCX names it, such as rocep1s0f0:1.
    roce_port: str | None = None


LOOPBACK = Interface("lo", "127.0.0.1", "127.0.0.0/8")


class _SocketAddress(ctypes.Structure):
    _fields_ = (("family", ctypes.c_ushort), ("port", ctypes.c_ushort), ("ip", ctypes.c_ubyte * 4))


class _Entry(ctypes.Structure):
    """The start of getifaddrs' struct ifaddrs."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.POINTER(_SocketAddress)),
        ("netmask", ctypes.POINTER(_SocketAddress)),
    )


def find() -> list[Interface]:
    """Return those that are up and have a link, without loopback."""
    roce_ports = {port.interface: port.name for port in rdma.find() if not port.is_infiniband}
    interfaces = []
    for name, address in _addresses():
        folder = Path("/sys/class/net", name)
        speed = read_setting(folder / "speed")
        interfaces.append(
            Interface(
                name,
                str(address.ip),
                str(address.network),
                speed=int(speed) if speed.isdecimal() else 0,
                is_wireless=(folder / "wireless").exists(),
                roce_port=roce_ports.get(name),
            )
        )
    return interfaces


def _addresses() -> Iterator[tuple[str, ipaddress.IPv4Interface]]:
    """The standard library cannot list addresses, and vendors' images may lack psutil and `ip`."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "cannot list the network interfaces")
    try:
        position = first.value
        while position:
            entry = _Entry.from_address(position)
            position = entry.next
            state = entry.flags & (_IFF_UP | _IFF_RUNNING | _IFF_LOOPBACK)
            is_ipv4 = entry.address and entry.address.contents.family == socket.AF_INET
            if is_ipv4 and state == _IFF_UP | _IFF_RUNNING:
                ip, mask = (bytes(part.contents.ip) for part in (entry.address, entry.netmask))
                yield entry.name.decode(), ipaddress.IPv4Interface((ip, socket.inet_ntoa(mask)))
    finally:
        libc.freeifaddrs(first)
