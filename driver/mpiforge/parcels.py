"""The packages that leave a channel, each with the note that lies beside it."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mpiforge import conda, files, instructions, mirror, published
from mpiforge.channel import MIRROR_SUFFIX, index_entries
from mpiforge.errors import MpiforgeError
from mpiforge.indexes import Entry
from mpiforge.project import Project
from mpiforge.records import Record


@dataclass(frozen=True)
class Parcel:
    subdir: str
    file: str
    path: Path
    entry: Entry
    # None for a copy of another channel's package.
    record: Record | None = None

    @property
    def name(self) -> str:
        return f"{self.subdir}/{self.file}"

    @property
    def sha256(self) -> str:
        return self.record.sha256 if self.record else str(self.entry["sha256"])

    @property
    def note_name(self) -> str:
        return published.record_name(self.record) if self.record else self.name + MIRROR_SUFFIX

    @property
    def note(self) -> bytes:
        text = self.record.to_text() if self.record else json.dumps(self.entry, indent=2)
        return text.encode()

    @property
    def is_selector(self) -> bool:
        return bool(self.record and self.record.selector)

    def with_content(self, package: Path) -> "Parcel":
        """Describe another machine's build of the same package."""
        record = self.record and replace(self.record, sha256=files.sha256(package))
        return replace(self, entry=index_entries([package], self.subdir)[self.file], record=record)

    def conflict(self, address: str) -> MpiforgeError:
        return MpiforgeError(
            f"{address} has another {self.name}, and a published file never changes",
            "Both were built without knowing of the other. Build into an empty --channel, with "
            "--reuse and a folder or bucket that holds the published packages, and publish that.",
        )


def ours(project: Project, records: Sequence[Record]) -> list[Parcel]:
    """Return the records' packages, checked, and each after those that it needs."""
    entries = project.channel.entries(records)
    parcels = []
    for record in instructions.in_order(records):
        path = project.channel.verify(record)
        described = replace(record, summary=record.summary or conda.summary(path))
        parcels.append(Parcel(record.subdir, record.file, path, entries[record.name], described))
    return parcels


def mirrored(project: Project, records: Sequence[Record], held: Collection[str]) -> list[Parcel]:
    """Return the linked packages that a channel of these records would hide.

    Those among the names `held` are left out.
    """
    local: dict[tuple[str, str, str], tuple[Path, Entry]] = {
        (entry["subdir"], entry["name"], entry["build"]): (path, entry)
        for path, entry in project.channel.mirrored().items()
    }
    parcels = []
    for subdir, name, spec, build in mirror.hidden(records):
        starts, ends = f"{subdir}/{name}-", (f"-{build}.conda", f"-{build}.tar.bz2")
        if any(other.startswith(starts) and other.endswith(ends) for other in held):
            continue
        path, entry = local.get((subdir, name, build), (None, {}))
        if not path or files.sha256(path) != entry["sha256"]:
            path, entry = mirror.get(project, subdir, spec, build)
        parcels.append(Parcel(subdir, path.name, path, entry))
    return parcels
