"""Builds many targets one by one, and goes on past those that fail."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mpiforge import progress
from mpiforge.building.build import build
from mpiforge.building.workspace import check_can_build
from mpiforge.channel.records import lowest_level
from mpiforge.config import Config, Target
from mpiforge.errors import MpiforgeError, PackageError
from mpiforge.machine.detection import detect
from mpiforge.planning.plan import plan
from mpiforge.planning.resolve import resolve
from mpiforge.settings import Settings


@dataclass(frozen=True)
class Outcome:
    target: str
    # The level that it reached, `failed`, or `unavailable` if nothing could be tried.
    result: str
    reason: str = ""


def build_each(settings: Settings, config: Config, targets: Sequence[Target]) -> Iterator[Outcome]:
    # A mistake in a recipe shows here, and so cannot pass for a target that is unavailable.
    resolve(settings, config, targets)
    own_system = (detect(config.machines).target or "").partition("-")[0]
    failures: dict[str, str] = {}
    for target in targets:
        # This machine's GPU says nothing about another board's.
        hides_gpu = settings.no_gpu_tests or target.system != own_system
        yield _build(replace(settings, no_gpu_tests=hides_gpu), config, target, failures)


def _build(settings: Settings, config: Config, target: Target, failures: dict[str, str]) -> Outcome:
    """`failures` is by fingerprint, since many targets share a package that takes long to fail."""
    try:
        check_can_build(settings, [target])
        # This fetches the sources, and solves PyTorch.
        steps = plan(resolve(settings, config, [target], purpose="build")).steps
    except MpiforgeError as error:
        progress.warn(f"{target.id}: {error}")
        return Outcome(target.id, "unavailable", error.summary)
    for step in steps:
        if step.record.fingerprint in failures:
            return Outcome(target.id, "failed", failures[step.record.fingerprint])
    try:
        return Outcome(
            target.id, lowest_level(build(settings, config, [target]).records_of(target.id))
        )
    except (MpiforgeError, OSError) as error:
        progress.warn(f"{target.id}: {error}")
        summary = str(error).partition("\n")[0]
        if isinstance(error, PackageError):
            failures[error.fingerprint] = summary
        return Outcome(target.id, "failed", summary)
