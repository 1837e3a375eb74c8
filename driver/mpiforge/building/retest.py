"""Reruns the test sections of packages in the channel, and records the levels that they reach."""

from dataclasses import dataclass, replace
from pathlib import Path

from mpiforge.building.workspace import Workspace
from mpiforge.channel import Channel
from mpiforge.errors import StepError
from mpiforge.planning.plan import Step


@dataclass(frozen=True)
class TestResult:
    step: Step
    level: str | None
    failure: StepError | None
    log: Path

    def to_json(self) -> dict[str, object]:
        return {
            "target": self.step.target.id,
            "package": self.step.record.package,
            "version": self.step.record.version,
            "passed": not self.failure,
            "level": self.level,
            "log": str(self.log),
        }


def retest(step: Step, workspace: Workspace, channel: Channel) -> TestResult:
    workspace.prepare(step, channel, step.needs)
    try:
        level = workspace.test(step, channel.verify(step.record).resolve())
    except StepError as failure:
        channel.write_record(replace(step.record, level="built"))
        return TestResult(step, None, failure, workspace.log_path(step))
    if not step.record.has_reached(level):
        channel.write_record(replace(step.record, level=level))
    workspace.finish(step)
    return TestResult(step, level, None, workspace.log_path(step))
