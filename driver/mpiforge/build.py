"""Carries out a plan: build, audit, test, and only then promote."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from itertools import pairwise
from pathlib import Path

from mpiforge import files, instructions, mirror, reports, toolkit
from mpiforge.errors import InputError, StepError
from mpiforge.plan import EVERY, Step
from mpiforge.project import Project
from mpiforge.records import LEVELS, Record
from mpiforge.targets import Target
from mpiforge.workspace import Workspace, check_can_build, open_workspace


@dataclass(frozen=True)
class TestResult:
    step: Step
    level: str | None
    failure: StepError | None
    log: Path

    def to_json(self) -> dict[str, object]:
        return {
            "target": self.step.package.target.id,
            "package": self.step.record.package,
            "version": self.step.record.version,
            "passed": not self.failure,
            "level": self.level,
            "log": str(self.log),
        }


def build(project: Project, wanted: Sequence[str], targets: Sequence[Target] = ()) -> list[Step]:
    """Bring the channel up to date, and return the steps with their finished records."""
    targets = targets or project.targets()
    check_can_build(project.settings, targets)
    steps = project.plan(targets, wanted)
    if _is_up_to_date(project, steps):
        for step in steps:
            _report_reuse(project, step)
        return steps
    with open_workspace(project) as workspace:
        steps = _plan_without_damaged(project, targets, wanted)
        project.channel.repair(target.platform for target in targets)
        # What can fail quickly comes before any compile.
        for step in steps:
            if step.action == "build":
                toolkit.check(step.package)
        project.prepare(targets, wanted, every=False)
        project.plan(targets, wanted, solve=True)
        steps = project.prepare(targets, wanted, every=False)
        to_build = [step for step in steps if step.action == "build"]
        for step in to_build:
            workspace.stage(step)
        upcoming = {a.record.stem: b for a, b in pairwise(to_build) if not a.record.selector}
        finished = {record.stem: record for record in project.channel.contents().records}
        for step in steps:
            if step.action == "build":
                needs = [finished[record.stem] for record in step.needs]
                stem = step.record.stem
                finished[stem] = _build_one(workspace, step, needs, upcoming.get(stem))
            else:
                if not _is_here(project, step):
                    project.reusable.bring(step.record, project.channel, workspace.root)
                    finished[step.record.stem] = step.record
                _report_reuse(project, step)
            mirror.update(project)
    return [replace(step, record=finished[step.record.stem]) for step in steps]


def _plan_without_damaged(
    project: Project, targets: Sequence[Target], wanted: Sequence[str]
) -> list[Step]:
    """Delete damaged packages. Their records stay, so that no name gets other content."""
    while True:
        steps = project.plan(targets, wanted)
        if not (damaged := _damaged(project, steps)):
            return steps
        for path in damaged:
            project.progress.warn(f"{path} is damaged, so it is removed from the channel")
            path.unlink()


def _damaged(project: Project, steps: Sequence[Step]) -> list[Path]:
    return project.channel.damaged(step.record for step in steps if _is_here(project, step))


def _is_here(project: Project, step: Step) -> bool:
    return step.action == "reuse" and project.channel.path_of(step.record).is_file()


def _is_up_to_date(project: Project, steps: Sequence[Step]) -> bool:
    return (
        all(_is_here(project, step) for step in steps)
        and project.channel.is_indexed()
        and not mirror.missing(project)
        and not _damaged(project, steps)
    )


def _report_reuse(project: Project, step: Step) -> None:
    if step.record.selector:
        return
    project.progress.note(f"reuse {step.record.package} {step.record.version} {step.record.build}")
    for source in step.package.sources:
        if source.fallback:
            project.progress.warn(
                f"this is Debian's {source.name} {source.version}, taken when upstream could not "
                "be reached. --refresh tries upstream again."
            )


def _build_one(
    workspace: Workspace, step: Step, needs: Sequence[Record], upcoming: Step | None
) -> Record:
    project = workspace.project
    workspace.prepare(step, needs)
    package = workspace.build(step, upcoming)
    # Before the tests, since it names a missing library better than a failed import does.
    workspace.audit(step, package)
    record = replace(
        step.record,
        level=workspace.test(step, package),
        sha256=files.sha256(package),
        builder=project.settings.builder,
        built_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )
    project.channel.promote(package, record)
    workspace.finish(step)
    return record


def built_steps(project: Project, targets: Sequence[Target], wanted: Sequence[str]) -> list[Step]:
    """Return one step for each named package, or for all, which must be in the channel."""
    named = {name.lower() for name in wanted}
    planned = reports.shown(project.plan(targets, wanted))
    steps = [step for step in planned if not named or step.record.package in named]
    _check_built(project, steps)
    return list({step.record.stem: step for step in steps}.values())


def built_records(project: Project, targets: Sequence[Target]) -> list[Record]:
    """Return the targets' records: all the usual ones, and the optional ones that are built."""
    usual = project.plan(targets)
    _check_built(project, [*reports.shown(usual), *usual])
    steps = (step for step in project.plan(targets, [EVERY]) if _is_here(project, step))
    return list({step.record.name: step.record for step in steps}.values())


def _check_built(project: Project, steps: Sequence[Step]) -> None:
    for step in steps:
        if not _is_here(project, step):
            raise InputError(
                f"{step.record.package} is not built for {step.package.target.id}: {step.reason}",
                "Run `mpiforge build` with the same options first.",
            )


def retest(project: Project, wanted: Sequence[str]) -> list[TestResult]:
    """Rerun the test sections of packages in the channel, and record the levels that they reach."""
    targets = project.targets()
    check_can_build(project.settings, targets)
    steps = built_steps(project, targets, wanted)
    results = []
    with open_workspace(project) as workspace:
        for step in steps:
            log = workspace.log_path(step)
            workspace.prepare(step, step.needs)
            try:
                level = workspace.test(step, project.channel.verify(step.record).resolve())
            except StepError as failure:
                project.channel.write_record(replace(step.record, level="built"))
                results.append(TestResult(step, None, failure, log))
                continue
            if LEVELS.index(level) > LEVELS.index(step.record.level):
                project.channel.write_record(replace(step.record, level=level))
            workspace.finish(step)
            results.append(TestResult(step, level, None, log))
    return results


def install_specs(project: Project, steps: Sequence[Step]) -> list[str]:
    """Return the specs that select one target's steps."""
    return instructions.specs([s.record for s in steps], project.channel.contents().records)


def install_line(project: Project, steps: Sequence[Step]) -> str:
    """Return the conda command that installs one target's steps."""
    path = os.path.relpath(project.channel.root)
    # conda takes a bare word for the name of a hosted channel.
    folder = str(project.channel.root.resolve()) if path.startswith(".") else f"./{path}"
    channels = [folder, *project.variants.channels]
    return instructions.conda_line(channels, install_specs(project, steps))
