"""Decides how many ranks each host runs."""

import itertools
import math
from collections.abc import Iterable, Sequence

from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import InputError


def place(hosts: Sequence[Host], gpus: Sequence[int], ranks: int | None) -> list[int]:
    """Fill the hosts' slots in order. A host without a count has one for each GPU, or else one.

    Further ranks are dealt out to the hosts without a count, or if there are none, to all.
    """
    slots = _slots(hosts, gpus)
    if not any(slots):
        raise InputError("every host has slots=0", "Give at least one host a slot.")
    left = sum(slots) if ranks is None else ranks
    counts = []
    for available in slots:
        counts.append(min(available, left))
        left -= counts[-1]

    takers = [index for index, host in enumerate(hosts) if host.slots is None]
    takers = takers or [index for index, available in enumerate(slots) if available]
    while left:
        takers = [index for index in takers if counts[index] != hosts[index].max_slots]
        if not takers:
            raise InputError(
                f"{ranks} ranks do not fit: max_slots allows {sum(counts)}",
                "Lower -n, or raise max_slots in the host file.",
            )
        for index in itertools.islice(takers, left):
            counts[index] += 1
            left -= 1
    return counts


def ranks_left(hosts: Sequence[Host], gpus: Sequence[int], ranks: int, listed: int) -> int:
    """Return how many of the ranks run on these, which are what is left of `listed` hosts.

    Spare slots take over, but no host is crowded more than it was.
    """
    crowded = math.ceil(ranks * len(hosts) / listed)
    if all(host.max_slots for host in hosts):
        crowded = min(crowded, sum(host.max_slots or 0 for host in hosts))
    return min(ranks, max(sum(_slots(hosts, gpus)), crowded))


def count_usable(hosts: Iterable[Host]) -> int:
    """As --min-hosts counts them."""
    return sum(host.slots != 0 for host in hosts)


def _slots(hosts: Sequence[Host], gpus: Sequence[int]) -> list[int]:
    return [
        max(1, count) if host.slots is None else host.slots
        for host, count in zip(hosts, gpus, strict=True)
    ]
