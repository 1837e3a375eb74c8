"""Views of the matrix: its levels, and a target's variant file."""

from collections.abc import Sequence

from mpiforge import debian, fetch
from mpiforge.errors import InputError
from mpiforge.plan import Step, link_key
from mpiforge.project import Project
from mpiforge.recipes import variant_text
from mpiforge.records import LEVELS
from mpiforge.sources import Source
from mpiforge.targets import Target


def shown(steps: Sequence[Step]) -> list[Step]:
    """Leave out selectors, which like the index only describe the channel."""
    return [step for step in steps if not step.record.selector]


def level_of(steps: Sequence[Step]) -> str:
    """Return the level that all of a target's packages have reached."""
    return min((step.record.level for step in shown(steps)), key=LEVELS.index, default=LEVELS[0])


def describe_targets(project: Project, globs: Sequence[str]) -> list[dict[str, object]]:
    started = {record.target for record in project.channel.contents().records}
    return [
        {
            **target.facts,
            "gpu_archs": list(target.gpu_archs),
            "level": level_of(project.plan([target]) if target.id in started else []),
        }
        for target in project.select(globs)
    ]


def variant_file(project: Project, target: Target) -> tuple[dict[str, str], str]:
    """Return the keys with which a plain builder makes this target, and the file's text."""
    variant = dict(target.variant)
    for step in project.plan([target]):
        for source in step.package.sources:
            variant |= source.variant(_address(project, source))
        if step.is_solved:
            variant |= {link_key(n): link["build"] for n, link in step.record.inputs.links.items()}
    return variant, f"# The variant of {target.id}.\n{variant_text(variant)}"


def _address(project: Project, source: Source) -> str:
    path = fetch.cached_path(source, project.settings.cache)
    if path.is_dir():
        raise InputError(
            f"a variant file cannot name the folder {path} as a source",
            f"Pack it with tar, and pass --source {source.name}=FILE.",
        )
    if source.origin == "upstream":
        return source.location
    return path.absolute().as_uri() if path.exists() else debian.public_address(source.location)
