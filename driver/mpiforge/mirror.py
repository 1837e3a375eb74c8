"""Copies into the channel the linked packages that our own would hide.

Under strict channel priority, our `pytorch` for one target hides conda-forge's for all others.
"""

from collections.abc import Sequence
from pathlib import Path

from mpiforge import conda, packages
from mpiforge.errors import MpiforgeError
from mpiforge.indexes import Entry
from mpiforge.project import Project
from mpiforge.records import Record


def hidden(records: Sequence[Record]) -> list[tuple[str, str, str, str]]:
    """Return the subdir, name, spec and build of each linked package that these records hide."""
    ours = {record.package for record in records}
    return sorted(
        {
            (record.subdir, name, link["spec"], link["build"])
            for record in records
            for name, link in record.inputs.links.items()
            if name in ours
        }
    )


def missing(project: Project) -> list[tuple[str, str, str]]:
    """Return the subdir, spec and build of each hidden package that is not copied yet."""
    copied = {(e["subdir"], e["name"], e["build"]) for e in project.channel.mirrored().values()}
    return [
        (subdir, spec, build)
        for subdir, name, spec, build in hidden(project.channel.contents().records)
        if (subdir, name, build) not in copied
    ]


def get(project: Project, subdir: str, spec: str, build: str) -> tuple[Path, Entry]:
    """Download a package, and return its path and its index entry."""
    found = conda.search(spec, project.variants.channels, subdir)
    if not (entry := next((entry for entry in found if entry["build"] == build), None)):
        raise MpiforgeError(
            f"cannot copy {spec} ({build}) into the channel, since no channel offers it",
            "Packages that pin it need a channel of their own, or flexible channel priority.",
        )
    return packages.fetch(entry, project.settings.cache, project.progress)


def update(project: Project) -> None:
    for subdir, spec, build in missing(project):
        project.channel.add_mirrored(*get(project, subdir, spec, build))
