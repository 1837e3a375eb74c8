"""Copies into the channel the locked dependencies that our own would hide.

Under strict channel priority, our `pytorch` for one target hides conda-forge's for all others.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mpiforge.base import conda
from mpiforge.channel.local import Channel
from mpiforge.channel.records import Record
from mpiforge.channel.repodata import Entry
from mpiforge.errors import MpiforgeError


class Hidden(NamedTuple):
    subdir: str
    name: str
    spec: str
    build: str

    def is_named(self, path: str) -> bool:
        ends = (f"-{self.build}.conda", f"-{self.build}.tar.bz2")
        return path.startswith(f"{self.subdir}/{self.name}-") and path.endswith(ends)


def hidden(records: Sequence[Record]) -> list[Hidden]:
    """Return the locked dependencies that these records hide."""
    ours = {record.package for record in records}
    links = ((r.subdir, name, link) for r in records for name, link in r.inputs.links.items())
    return sorted({Hidden(s, n, link["spec"], link["build"]) for s, n, link in links if n in ours})


def missing(channel: Channel) -> list[Hidden]:
    copies = [f"{path.parent.name}/{path.name}" for path in channel.mirrored()]
    return [h for h in hidden(channel.contents().records) if not any(map(h.is_named, copies))]


def find(package: Hidden, channels: Sequence[str]) -> Entry:
    found = conda.search(package.spec, channels, package.subdir)
    if not (entry := next((entry for entry in found if entry["build"] == package.build), None)):
        raise MpiforgeError(
            f"cannot copy {package.spec} ({package.build}) into the channel, since no channel "
            "offers it",
            "Packages that pin it need a channel of their own, or flexible channel priority.",
        )
    return entry
