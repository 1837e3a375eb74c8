"""The project's version, and what this copy was compiled for. Neither needs PyTorch loaded."""

from pathlib import Path
from typing import NamedTuple

# The package's own version is PyTorch's.
PROJECT = "0.2.0"
# Raise it whenever an agent of the last release would miss or misread a call.
AGENT_PROTOCOL = 4


class Build(NamedTuple):
    torch: str
    torch_revision: str
    wire_protocol: str


def read_build() -> Build | None:
    """Return None if the compiled part is missing."""
    try:
        return Build(*Path(__file__).with_name("built_for.txt").read_text().splitlines())
    except (OSError, TypeError):
        return None


def describe() -> str:
    build = read_build()
    compiled = (
        f"built for PyTorch {build.torch}, wire protocol {build.wire_protocol}"
        if build
        else "not compiled"
    )
    return f"{PROJECT} ({compiled}, agent protocol {AGENT_PROTOCOL})"
