"""Copies into the channel the linked packages that our own would hide.

Under strict channel priority, our `pytorch` for one target hides conda-forge's for all others.
"""

from mpiforge import conda, fetch
from mpiforge.errors import MpiforgeError
from mpiforge.project import Project
from mpiforge.sources import Source


def missing(project: Project) -> list[tuple[str, str, str]]:
    """Return the subdir, spec and build of each hidden package that is not copied yet."""
    records = project.channel.contents().records
    ours = {record.package for record in records}
    copied = {(e["subdir"], e["name"], e["build"]) for e in project.channel.mirrored().values()}
    return sorted(
        {
            (record.subdir, link["spec"], link["build"])
            for record in records
            for name, link in record.inputs.links.items()
            if name in ours and (record.subdir, name, link["build"]) not in copied
        }
    )


def update(project: Project) -> None:
    for subdir, spec, build in missing(project):
        found = conda.search(spec, project.variants.channels, subdir)
        if not (entry := next((entry for entry in found if entry["build"] == build), None)):
            raise MpiforgeError(
                f"cannot copy {spec} ({build}) into the channel, since no channel offers it",
                "Packages that pin it need a channel of their own, or flexible channel priority.",
            )
        # The entry is kept as served, with the repairs that channels make to requirements.
        url, file, _ = (entry.pop(key) for key in ("url", "fn", "channel"))
        source = Source(entry["name"], entry["version"], "upstream", url, entry["sha256"])
        copy = fetch.fetch(source, project.settings.cache, project.progress)
        project.channel.add_mirrored(copy, file, entry)
