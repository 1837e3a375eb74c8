"""Resolves, plans and executes a build. A package is promoted after its audit and tests."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from itertools import pairwise
from pathlib import Path

from mpiforge import progress
from mpiforge.base import files
from mpiforge.building.workspace import Workspace, check_can_build, open_workspace
from mpiforge.channel import Channel, Record, mirror, package_cache
from mpiforge.config import Config, Target
from mpiforge.errors import MpiforgeError, PackageError, StepError
from mpiforge.planning.plan import Plan, Step, plan
from mpiforge.planning.resolve import resolve
from mpiforge.remote.store import ReadableChannel
from mpiforge.settings import Settings, project_version


def build(
    settings: Settings, config: Config, targets: Sequence[Target], wanted: Sequence[str] = ()
) -> Plan:
    """Bring the channel up to date, and return the plan with its finished records."""
    check_can_build(settings, targets)
    channel = Channel(settings.channel)
    resolution = resolve(settings, config, targets, wanted, "build")
    planned = plan(resolution)
    if _is_up_to_date(planned, channel):
        for step in planned.listed:
            _report_reuse(step)
        return planned
    with open_workspace(settings, config) as workspace:
        _remove_damaged(planned, channel)
        # Only a change of the channel outdates the plan: that, or a build that we waited for.
        while channel.contents() != resolution.available.local:
            resolution = resolve(settings, config, targets, wanted, "build")
            planned = plan(resolution)
            _remove_damaged(planned, channel)
        return execute(planned, workspace, channel)


def execute(planned: Plan, workspace: Workspace, channel: Channel) -> Plan:
    channel.repair(step.target.platform for step in planned.steps)
    to_build = [step for step in planned.steps if step.action == "build"]
    # What can fail quickly comes before any compile.
    for step in to_build:
        workspace.stage(step)
    upcoming = {a.record.stem: b for a, b in pairwise(to_build) if not a.record.metapackage}
    finished: dict[str, Record] = {}
    for step in planned.steps:
        stem = step.record.stem
        if step.action == "build":
            workspace.prepare(step, channel, [finished[record.stem] for record in step.needs])
            try:
                finished[stem] = _build_one(step, workspace, channel, upcoming.get(stem))
            except StepError as error:
                raise PackageError(error, step.record.fingerprint) from None
        finished.setdefault(stem, step.record)
        if step.published_in and not channel.path_of(step.record).exists():
            _download(step.record, step.published_in, channel, workspace.root / "tmp")
        if step.action == "reuse" and not step.record.metapackage:
            _report_reuse(step)
        for hidden in mirror.missing(channel):
            entry = mirror.find(hidden, workspace.config.channels)
            channel.add_mirrored(*package_cache.fetch(entry, workspace.settings.cache))
    return Plan(tuple(replace(s, record=finished[s.record.stem]) for s in planned.steps))


def _build_one(step: Step, workspace: Workspace, channel: Channel, upcoming: Step | None) -> Record:
    package = workspace.build(step, upcoming)
    # Before the tests, since it names a missing library better than a failed import does.
    workspace.audit(step, package)
    record = replace(
        step.record,
        level=workspace.test(step, package),
        sha256=files.sha256(package),
        builder=workspace.settings.builder,
        mpiforge=project_version(),
        built_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )
    channel.promote(package, record)
    workspace.finish(step)
    return record


def _download(record: Record, origin: ReadableChannel, channel: Channel, scratch: Path) -> None:
    copy = scratch / record.file
    with progress.step(f"download {record.file}") as show:
        if not origin.download(record.name, copy, show) or files.sha256(copy) != record.sha256:
            raise MpiforgeError(
                f"{origin.address}/{record.name} is gone, or differs from its record",
                "Delete it there, or leave out --reuse to build it here.",
            )
        channel.promote(copy, record)
    copy.unlink()


def _is_up_to_date(planned: Plan, channel: Channel) -> bool:
    return (
        all(step.is_in_channel for step in planned.steps)
        and channel.is_indexed()
        and not mirror.missing(channel)
        and not channel.damaged(step.record for step in planned.steps)
    )


def _remove_damaged(planned: Plan, channel: Channel) -> None:
    """Their records stay, so that no name gets other content."""
    for path in channel.damaged(step.record for step in planned.steps if step.is_in_channel):
        progress.warn(f"{path} is damaged, so it is removed from the channel")
        path.unlink()


def _report_reuse(step: Step) -> None:
    progress.note(f"reuse {step.title} {step.record.build}")
    for source in step.package.sources:
        if source.fallback:
            progress.warn(
                f"this is Debian's {source.name} {source.version}, taken when upstream could not "
                "be reached. --refresh tries upstream again."
            )
