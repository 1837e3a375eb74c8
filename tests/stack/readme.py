"""The README's commands, so that the tests run what users read."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


def block(containing):
    """Return the first block of shell commands that holds this text."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)
    return next(commands for commands in blocks if containing in commands)
