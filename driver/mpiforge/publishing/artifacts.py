"""The packages that leave a channel, each with the note that lies beside it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mpiforge.base import conda, files
from mpiforge.channel import Entry, Record, instructions, mirror, package_cache
from mpiforge.channel.local import MIRROR_SUFFIX, Channel, index_entries
from mpiforge.channel.mirror import Hidden
from mpiforge.config import Config
from mpiforge.errors import MpiforgeError
from mpiforge.settings import Settings


@dataclass(frozen=True)
class Artifact:
    subdir: str
    path: Path
    entry: Entry
    # None for a copy of another channel's package.
    record: Record | None = None

    @property
    def file(self) -> str:
        return self.path.name

    @property
    def name(self) -> str:
        return f"{self.subdir}/{self.file}"

    @property
    def sha256(self) -> str:
        return self.record.sha256 if self.record else str(self.entry["sha256"])

    @property
    def note_name(self) -> str:
        return self.record.record_name if self.record else self.name + MIRROR_SUFFIX

    @property
    def note(self) -> bytes:
        text = self.record.to_text() if self.record else json.dumps(self.entry, indent=2)
        return text.encode()

    @property
    def is_metapackage(self) -> bool:
        return bool(self.record and self.record.metapackage)

    def with_content(self, package: Path) -> "Artifact":
        """Describe another machine's build of the same package."""
        record = self.record and replace(self.record, sha256=files.sha256(package))
        return replace(self, entry=index_entries([package], self.subdir)[self.file], record=record)

    def conflict(self, address: str) -> MpiforgeError:
        return MpiforgeError(
            f"{address} has another {self.name}, and a published file never changes",
            "Both were built without knowing of the other. Build into an empty --channel, with "
            "--reuse and a folder or bucket that holds the published packages, and publish that.",
        )


def ours(channel: Channel, records: Sequence[Record]) -> list[Artifact]:
    """Return the records' packages, checked, and each after those that it needs."""
    entries = channel.entries(records)
    artifacts = []
    for record in instructions.in_order(records):
        path = channel.verify(record)
        described = replace(record, summary=record.summary or conda.summary(path))
        artifacts.append(Artifact(record.subdir, path, entries[record.name], described))
    return artifacts


def downloaded(found: Entry, cache: Path) -> Artifact:
    path, entry = package_cache.fetch(found, cache)
    return Artifact(entry["subdir"], path, entry)


def mirrored(packages: Sequence[Hidden], settings: Settings, config: Config) -> Iterator[Artifact]:
    """Yield the channel's copy of each package if that is whole, and else download it."""
    entries = Channel(settings.channel).mirrored()
    copies = [Artifact(path.parent.name, path, entry) for path, entry in entries.items()]
    for package in packages:
        same = (copy for copy in copies if package.is_named(copy.name))
        whole = next((copy for copy in same if files.sha256(copy.path) == copy.sha256), None)
        yield whole or downloaded(mirror.find(package, config.channels), settings.cache)
