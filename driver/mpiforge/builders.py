"""The command lines that build a staged recipe and test a package."""

from collections.abc import Sequence
from pathlib import Path

from mpiforge.process import Command

# Variables, since conda-build passes no such options on to rattler-build.
ENVIRONMENT = {
    "RATTLER_BUILD_LOG_STYLE": "simple",
    "RATTLER_BUILD_COLOR": "never",
    "RATTLER_BUILD_WRAP_LOG_LINES": "false",
    "CONDA_CHANNEL_PRIORITY": "strict",
    "NO_COLOR": "1",
}
# Printed with a script's first output. By then the builder needs the package cache no more.
SCRIPT_STARTS = "==> Running build script"


def build_command(
    builder: Path, staged: Path, output: Path, channels: Sequence[str], platform: str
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
        f"--target-platform={platform}",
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
