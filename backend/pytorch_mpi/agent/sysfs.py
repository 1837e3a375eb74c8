"""Reads what the kernel shows under /sys and /proc."""

import os
from contextlib import suppress
from pathlib import Path


def read_setting(path: Path) -> str:
    """Return nothing if there is none to give. An Orin Nano's idle thermal zones give EAGAIN."""
    with suppress(OSError), path.open("rb") as file:
        return os.fsdecode(file.read() or b"").strip()
    return ""
