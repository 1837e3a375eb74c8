"""Decides what to build, under which names, and why. Reads and changes nothing."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mpiforge.channel import Record
from mpiforge.config import Target
from mpiforge.planning.packages import Package, predecessors
from mpiforge.planning.resolve import Resolution
from mpiforge.remote.store import ReadableChannel


@dataclass(frozen=True)
class Step:
    package: Package
    action: str
    reason: str
    # The record that exists, or the one that the build will complete.
    record: Record
    # Our packages that it needs, directly or not.
    needs: tuple[Record, ...]
    # Where to download it from, if only a published channel has it.
    published_in: ReadableChannel | None = None

    @property
    def target(self) -> Target:
        return self.package.target

    @property
    def title(self) -> str:
        return f"{self.record.package} {self.record.version}"

    @property
    def is_in_channel(self) -> bool:
        return bool(self.record.sha256) and not self.published_in

    def to_json(self) -> dict[str, str]:
        return {
            "target": self.target.id,
            "package": self.record.package,
            "version": self.record.version,
            "action": self.action,
            "reason": self.reason,
        }


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]

    @property
    def listed(self) -> list[Step]:
        return [step for step in self.steps if not step.record.metapackage]

    def records_of(self, target: str) -> list[Record]:
        return [step.record for step in self.steps if step.target.id == target]


def plan(resolution: Resolution) -> Plan:
    available = resolution.available
    histories, numbers = available.histories(), dict(available.last_numbers)
    steps: dict[tuple[str, str], Step] = {}
    for package in resolution.packages:
        name, target = package.recipe.name, package.target.id
        direct = [steps[target, need] for need in package.draft.inputs.dependencies]
        needs = {r.package: r for step in direct for r in (*step.needs, step.record)}
        against = {step.record.package: step.record.stem for step in direct}
        draft, history = replace(package.draft, built_against=against), histories[name]
        published_in = None
        if record := available.reusable(draft, history):
            action = "reuse"
            reason = "already in the channel" if record.sha256 else f"shared with {record.target}"
            if published_in := available.published.get(record.name):
                reason = f"published in {published_in.address}"
        else:
            action = "build"
            lacking = filter(None, (source.unavailable_reason for source in package.sources))
            reason = "; ".join([_why(draft, history), *lacking])
            numbers[name] = numbers.get(name, -1) + 1
            record = _named(replace(draft, build_number=numbers[name]), package, resolution.labels)
            history.append(record)
        steps[target, name] = Step(
            package, action, reason, record, (*needs.values(),), published_in
        )
    return Plan(tuple(steps.values()))


def _named(draft: Record, package: Package, labels: Mapping[str, str]) -> Record:
    if build := package.recipe.build_string:
        return replace(draft, version=f"{draft.version}.{draft.build_number}", build=build)
    variant = draft.inputs.variant
    words = (label + variant[key] for key, label in labels.items() if key in variant)
    prefix = "".join(re.sub(r"[^A-Za-z0-9]", "", word) + "_" for word in words)
    return replace(draft, build=f"{prefix}h{draft.fingerprint[:10]}_{draft.build_number}")


def _why(draft: Record, history: Sequence[Record]) -> str:
    before = predecessors(draft.target, draft.configuration, history)
    if not (last := next((record for record in before if record.sha256), None)):
        return "not in the channel"
    new, old = draft.inputs, last.inputs
    reasons = [
        *(["its recipe changed"] if new.recipe != old.recipe else []),
        *(["its source changed"] if new.sources != old.sources else []),
        *(f"{key} changed" for key in _differences(new.variant, old.variant)),
        *(f"{name} has another build" for name in _differences(new.links, old.links)),
        *(f"{name} changed" for name in _differences(draft.built_against, last.built_against)),
    ]
    return ", ".join(reasons) or "a later build would hide it"


def _differences(new: Mapping[str, object], old: Mapping[str, object]) -> list[str]:
    return sorted(key for key in new.keys() | old.keys() if new.get(key) != old.get(key))
