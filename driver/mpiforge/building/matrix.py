"""Builds many targets one by one, and goes on past those that fail."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mpiforge import progress
from mpiforge.building.build import build
from mpiforge.building.workspace import check_can_build
from mpiforge.channel.records import lowest_level
from mpiforge.config import Config, Target
from mpiforge.errors import MpiforgeError, PackageError
from mpiforge.planning.plan import Step, plan
from mpiforge.planning.resolve import resolve
from mpiforge.settings import Settings


@dataclass(frozen=True)
class Outcome:
    target: str
    # The level that it reached, `failed`, or `unavailable` if nothing could be tried.
    result: str
    reason: str = ""


def build_each(settings: Settings, config: Config, targets: Sequence[Target]) -> Iterator[Outcome]:
    # By fingerprint, since many targets share a package that takes long to fail.
    failures: dict[str, str] = {}
    for target in targets:
        try:
            check_can_build(settings, [target])
            lacking = _lacking(settings, config, target)
        except MpiforgeError as error:
            progress.warn(f"{target.id}: {error}")
            yield Outcome(target.id, "unavailable", error.summary)
            continue
        if known := next(filter(None, (failures.get(s.record.fingerprint) for s in lacking)), ""):
            yield Outcome(target.id, "failed", known)
            continue
        try:
            built = build(settings, config, [target])
        except MpiforgeError as error:
            progress.warn(f"{target.id}: {error}")
            if isinstance(error, PackageError):
                failures[error.fingerprint] = error.summary
            yield Outcome(target.id, "failed", error.summary)
        else:
            yield Outcome(target.id, lowest_level(built.records_of(target.id)))


def _lacking(settings: Settings, config: Config, target: Target) -> list[Step]:
    """This also fetches the sources and solves PyTorch."""
    planned = plan(resolve(settings, config, [target], purpose="build"))
    return [step for step in planned.steps if step.action == "build"]
