"""One machine of a cluster, and the rules that every list of hosts shares."""

import ipaddress
import re
from dataclasses import dataclass

from pytorch_mpi.errors import InputError, excerpt

MAX_HOSTS = 65_536
MAX_SLOTS = 65_536

_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)


@dataclass(frozen=True)
class Host:
    name: str
    # None where the list gives no count.
    slots: int | None = None
    max_slots: int | None = None
    user: str | None = None
    port: int | None = None

    @property
    def login(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def checked_name(name: str, kind: str = "host") -> str:
    """Return the name if it is safe to hand to ssh and mpirun."""
    if name.startswith("-"):
        raise InputError(
            f"the {kind} name {excerpt(name)} starts with '-', which ssh would take for an option",
            "Correct the name.",
        )
    if not (_NAME.fullmatch(name) or (kind == "host" and is_ipv6(name))):
        raise InputError(
            f"{excerpt(name)} is not a {kind} name",
            f"Write one {kind}, with at most 253 letters, digits, '.', '-' and '_'.",
        )
    return name


def is_ipv6(name: str) -> bool:
    if ":" not in name or "%" in name:
        return False
    try:
        ipaddress.IPv6Address(name)
    except ValueError:
        return False
    return True


def checked_number(text: str, meaning: str, least: int = 0, most: int = MAX_SLOTS) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most):
        raise InputError(
            f"{excerpt(text)} is not a {meaning}", f"Write a whole number from {least} to {most}."
        )
    return int(text)


def check_host_count(hosts: int) -> None:
    if hosts > MAX_HOSTS:
        raise InputError(
            f"the list has more than {MAX_HOSTS:,} hosts", "Look for a mistake, or shorten it."
        )
