"""A GitHub Actions workflow: shared packages once, a job for each target, then one publish."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpiforge import progress
from mpiforge.base import templating
from mpiforge.config import Config, Target
from mpiforge.errors import InputError
from mpiforge.machine.selection import select_targets
from mpiforge.planning.plan import Plan, Step, plan
from mpiforge.planning.resolve import resolve
from mpiforge.settings import Settings

# GitHub's limit for one matrix.
_MAX_JOBS = 256
_NOARCH_JOB = "shared-noarch"


@dataclass(frozen=True)
class Workflow:
    text: str
    # Each set of labels, with the targets that it builds.
    runners: Mapping[tuple[str, ...], Sequence[str]]


def workflow(settings: Settings, config: Config, wanted: Sequence[str]) -> Workflow:
    chosen = select_targets(settings, config, ["*"])
    # What is shared goes to the first target's runner, and GitHub's own need no waiting for.
    chosen.sort(key=lambda target: "self-hosted" in _runner(config, target)["runner"])
    planned = _buildable(plan(resolve(settings, config, chosen, wanted)))
    targets = list({step.target.id: step.target for step in planned.steps}.values())
    if not 0 < len(targets) <= _MAX_JOBS:
        raise InputError(
            f"a workflow takes 1 to {_MAX_JOBS} targets, not {len(targets)}",
            "Choose them with --target.",
        )
    shared_jobs = []
    shared_by: dict[str, str] = {}
    shared = _shared(planned)
    if everywhere := _for_every_runner(shared):
        group = _Group(set(), [sharing[0] for sharing in everywhere])
        runner = _runner(config, group.builds[0].target)
        shared_jobs.append({"name": _NOARCH_JOB, "builds": group.lines(), **runner})
    for number, group in enumerate(_sharing_groups([s for s in shared if s not in everywhere]), 1):
        first = group.builds[0].target
        name = f"shared-{number}-{first.system}"
        shared_by |= dict.fromkeys(group.targets, name)
        shared_jobs.append({"name": name, "builds": group.lines(), **_runner(config, first)})
    jobs = [
        {"name": f"target-{t.id}", "target": t.id, **_runner(config, t)}
        | ({"shared": shared_by.get(t.id, "")} if shared_jobs else {})
        for t in targets
    ]
    runners: dict[tuple[str, ...], list[str]] = {}
    for target in targets:
        runners.setdefault(_runner(config, target)["runner"], []).append(target.id)
    text = templating.render(
        "workflow.yml",
        wanted=wanted,
        shared=shared_jobs,
        noarch=_NOARCH_JOB if everywhere else None,
        targets=jobs,
        publisher=min(runners, key=lambda labels: "self-hosted" in labels),
        environment=dict(_environment(settings)),
    )
    return Workflow(text, runners)


def _buildable(planned: Plan) -> Plan:
    sources = ((s.target.id, source) for s in planned.steps for source in s.package.sources)
    blocked = {target: s.unavailable_reason for target, s in sources if s.unavailable_reason}
    for reason in dict.fromkeys(blocked.values()):
        names = ", ".join(target for target in blocked if blocked[target] == reason)
        progress.warn(f"left out: {names}. {reason}")
    return Plan(tuple(step for step in planned.steps if step.target.id not in blocked))


@dataclass(frozen=True)
class _Group:
    """Targets that are joined by the packages which they share."""

    targets: set[str]
    # For each such package, the step of its first target.
    builds: list[Step]

    def lines(self) -> str:
        names: dict[str, list[str]] = {}
        for step in self.builds:
            names.setdefault(step.target.id, []).append(step.record.package)
        return "\n".join(" ".join([target, *packages]) for target, packages in names.items())


def _shared(planned: Plan) -> list[list[Step]]:
    """Return the steps of each package that several targets need."""
    users: dict[str, list[Step]] = {}
    # Not metapackages: they take no time, and would join targets that need different runners.
    for step in planned.listed:
        users.setdefault(step.record.name, []).append(step)
    return [same for same in users.values() if len(same) > 1]


def _for_every_runner(shared: Sequence[list[Step]]) -> list[list[Step]]:
    """Pick the noarch packages, which would join all targets, unless a shared build needs one."""
    steps = [sharing[0] for sharing in shared]
    noarch = {
        step.record.name
        for step in steps
        if all(record.subdir == "noarch" for record in (step.record, *step.needs))
    }
    needed = {r.name for step in steps if step.record.name not in noarch for r in step.needs}
    return [sharing for sharing in shared if sharing[0].record.name in noarch - needed]


def _sharing_groups(shared: Sequence[list[Step]]) -> list[_Group]:
    groups: list[_Group] = []
    for sharing in shared:
        targets = {step.target.id for step in sharing}
        joined = [group for group in groups if group.targets & targets]
        groups = [group for group in groups if not group.targets & targets]
        builds = [step for group in joined for step in group.builds]
        groups.append(_Group(targets.union(*(g.targets for g in joined)), [*builds, sharing[0]]))
    return groups


def _runner(config: Config, target: Target) -> dict[str, Any]:
    for runner in config.exports.runners:
        if runner.match.holds(target.facts):
            labels = tuple(label.format(**target.facts) for label in runner.labels)
            return {"runner": labels, "minutes": runner.minutes}
    raise InputError(f"no runner is known for {target.id}", "Add one under `runners`.")


def _environment(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield the variables that repeat the options which decide what is built."""
    default = Settings()
    values = {
        "TORCH_FROM": settings.torch_from,
        "SOURCES": settings.sources,
        "BUILDER": settings.builder != default.builder and settings.builder,
        "NO_GPU_TESTS": settings.no_gpu_tests and "1",
        "CUDA_HOME": settings.cuda_home and str(settings.cuda_home.absolute()),
        "RECIPES": settings.recipes != default.recipes and _in_repository(settings.recipes),
        "VARIANTS": ":".join(map(_in_repository, settings.variants)),
        "SOURCE": ":".join(f"{n}={_in_repository(p)}" for n, p in settings.local_sources.items()),
        "SOURCE_VERSION": ":".join(f"{n}={v}" for n, v in settings.source_versions.items()),
    }
    for name, value in values.items():
        if value and "${{" in value:
            raise InputError(f"GitHub would read {value} as an expression", "Rename it.")
        if value:
            yield f"MPIFORGE_{name}", value


def _in_repository(path: Path) -> str:
    relative = Path(os.path.relpath(path))
    if ".." in relative.parts or ":" in str(relative):
        raise InputError(
            f"a runner would not find {path}",
            "Move it into the repository, under a name without a colon, and export from the top.",
        )
    return str(relative)
