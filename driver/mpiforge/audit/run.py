"""Audits one wheel or conda package."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpiforge.audit.checks import Checks
from mpiforge.audit.unpack import unpack
from mpiforge.base import conda
from mpiforge.config import Config, Target
from mpiforge.machine.detection import virtual_packages_for


@dataclass(frozen=True)
class Finding:
    target: str
    package: str
    file: str
    check: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.file}: {self.problem}. {self.remedy}"


def audit(
    path: Path, target: Target, config: Config, channels: Sequence[str], under: Path
) -> list[Finding]:
    """Unpack and check a package in a temporary folder `under` another.

    `channels` hold our own packages, and come before those of the variant files.
    """
    under.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="audit-", dir=under) as scratch:
        contents, prefix = Path(scratch, "package"), Path(scratch, "requirements")
        contents.mkdir()
        package = unpack(path, contents, target)

        def install_requirements() -> dict[str, Path]:
            packages = conda.solve(
                package.conda_requirements,
                [*channels, *config.channels],
                target.platform,
                virtual_packages_for(target),
                constraints=package.conda_constraints,
            )
            conda.install(packages, prefix, target.platform)
            return {file.name: file for file in prefix.rglob("*.so*") if "stubs" not in file.parts}

        checks = Checks(package, target, config.libraries, install_requirements)
        return [Finding(target.id, path.name, file, *problem) for file, problem in checks.run()]
