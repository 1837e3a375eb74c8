"""The command lines that build a staged recipe and test a package."""

from collections.abc import Sequence
from pathlib import Path

from mpiforge.base.process import Command
from mpiforge.config import Target

# Printed with a script's first output. By then the builder needs the package cache no more.
SCRIPT_STARTS = "==> Running build script"


def build_command(
    builder: Path, staged: Path, output: Path, channels: Sequence[str], target: Target
) -> Command:
    # Without a build id the paths are the same every time, which ccache needs.
    common = ["--no-build-id", *(f"--channel={channel}" for channel in channels)]
    if builder.name == "conda-build":
        return [
            builder,
            staged / "recipe",
            *("--no-test", "--package-format=conda", *common),
            f"--exclusive-config-files={staged / 'variant.yaml'}",
            f"--output-folder={output}",
        ]
    return [
        builder,
        *("build", "--test=skip", "--channel-priority=strict", *common),
        f"--target-platform={target.platform}",
        f"--recipe={staged / 'recipe'}",
        f"--variant-config={staged / 'variant.yaml'}",
        f"--output-dir={output}",
    ]


def test_command(builder: Path, package: Path, output: Path, channels: Sequence[str]) -> Command:
    # conda-build hands recipes of this format to the rattler-build beside it, tests included.
    return [
        *(builder.with_name("rattler-build"), "test", "--channel-priority=strict"),
        *(f"--channel={channel}" for channel in channels),
        f"--package-file={package}",
        f"--output-dir={output}",
    ]
