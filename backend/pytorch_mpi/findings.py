"""What the checks of `run` and `doctor` have to say."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pytorch_mpi.errors import CommandError

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Finding:
    host: str
    check: str
    cause: str
    remedy: str
    severity: Literal["fault", "warning"] = "fault"

    def __str__(self) -> str:
        return f"{self.host}: {self.cause}" + f"\n  {self.remedy}" * bool(self.remedy)

    def as_warning(self) -> "Finding":
        return replace(self, severity="warning")

    def as_error(self) -> CommandError:
        return CommandError(f"{self.host}: {self.cause}", self.remedy)


@dataclass(frozen=True)
class Observation:
    host: str
    check: str
    result: str


@dataclass(frozen=True)
class GpuTrial:
    device_path: str
    device_wait: str
    result: Literal["passed", "failed", "unavailable"]
    cases_passed: int
    failed_case: str | None = None
    error: str | None = None
    milliseconds: dict[str, float] | None = None


@dataclass(frozen=True)
class GpuReport:
    trials: list[GpuTrial]
    gloo_milliseconds: dict[str, float] | None
    # The variables to set, unless even the defaults fail.
    settings: dict[str, str] | None


@dataclass
class Report:
    observations: list[Observation] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    gpu: GpuReport | None = None

    def observe(self, host: str, check: str, result: str) -> None:
        self.observations.append(Observation(host, check, result))

    def fault(self, host: str, check: str, cause: str, remedy: str) -> None:
        self.findings.append(Finding(host, check, cause, remedy))

    def warn(self, host: str, check: str, cause: str, remedy: str) -> None:
        self.findings.append(Finding(host, check, cause, remedy, "warning"))


def has_faults(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "fault" for finding in findings)


def some(texts: Sequence[str], most: int, joint: str = ", ") -> str:
    more = f"{joint.strip(', ')} and {len(texts) - most:,} more"
    return joint.join(texts[:most]) + more * (len(texts) > most)


def sanitize(output: str) -> str:
    """Return another program's output on one line, without this user's secrets."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            output = output.replace(value, f"${name}")
    output = re.sub(r"(?<=://)[^/@\s]+@", "", output)
    return " ".join("".join(c if c.isprintable() else " " for c in output).split())[:500]
