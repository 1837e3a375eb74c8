"""What the commands ask of a plan, short of executing it."""

from collections.abc import Sequence
from pathlib import Path

from mpiforge.channel import Channel
from mpiforge.channel.records import Record, lowest_level
from mpiforge.config import Config, Source, Target
from mpiforge.errors import InputError
from mpiforge.machine.selection import select_targets
from mpiforge.planning import debian, source_cache
from mpiforge.planning.packages import UNSOLVED
from mpiforge.planning.plan import Plan, Step, plan
from mpiforge.planning.resolve import Resolution, resolve
from mpiforge.settings import Settings


def describe_targets(settings: Settings, config: Config) -> list[dict[str, object]]:
    targets = select_targets(settings, config, ["*"])
    known = {record.target for record in Channel(settings.channel).contents().records}
    started = [target for target in targets if target.id in known]
    planned = plan(resolve(settings, config, started)) if started else Plan(())
    return [
        {**t.facts, "gpu_archs": list(t.gpu_archs), "level": lowest_level(planned.records_of(t.id))}
        for t in targets
    ]


def built_steps(resolution: Resolution, wanted: Sequence[str] = ()) -> list[Step]:
    """Return one step for each named package, or for all, which must be in the channel."""
    named = {name.lower() for name in wanted}
    planned = plan(resolution)
    steps = [s for s in planned.steps if s.record.package in named] if named else planned.listed
    _check_built(steps)
    return list({step.record.stem: step for step in steps}.values())


def built_records(resolution: Resolution) -> list[Record]:
    """Return all the usual packages' records, and those of the optional ones that are built."""
    steps = plan(resolution).steps
    usual = [step for step in steps if not step.package.recipe.optional]
    needed = {record.name for step in usual for record in (step.record, *step.needs)}
    listed_first = sorted(steps, key=lambda step: step.record.metapackage)
    _check_built([step for step in listed_first if step.record.name in needed])
    return list({step.record.name: step.record for step in steps if step.is_in_channel}.values())


def _check_built(steps: Sequence[Step]) -> None:
    for step in steps:
        if not step.is_in_channel:
            raise InputError(
                f"{step.record.package} is not built for {step.target.id}: {step.reason}",
                "Run `mpiforge build` with the same options first.",
            )


def plain_variant(target: Target, resolution: Resolution, cache: Path) -> dict[str, str]:
    """Return the keys with which a plain builder makes this target."""
    variant = dict(target.variant)
    for package in (p for p in resolution.packages if p.target.id == target.id):
        for source in package.sources:
            variant |= source.variant(_address(source, cache))
        if UNSOLVED not in package.locked_builds.values():
            variant |= package.locked_builds
    return variant


def _address(source: Source, cache: Path) -> str:
    path = source_cache.cached_path(source, cache)
    if path.is_dir():
        raise InputError(
            f"a variant file cannot name the folder {path} as a source",
            f"Pack it with tar, and pass --source {source.name}=FILE.",
        )
    if source.origin == "upstream":
        return source.location
    return path.absolute().as_uri() if path.exists() else debian.public_address(source.location)
