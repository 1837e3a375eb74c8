"""This Python, which every host has at the same path."""

import sys
from pathlib import Path


def programs_folder() -> Path:
    return Path(sys.executable).parent


def command_for_module(name: str) -> list[str]:
    """Unlike under `python -m`, a random.py in the current folder cannot hide Python's own."""
    without_folder = "import sys; sys.path[:] = filter(None, sys.path)"
    return [sys.executable, "-c", f"{without_folder}; from {name} import main; main()"]
