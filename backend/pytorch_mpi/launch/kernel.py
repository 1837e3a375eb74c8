"""Reads what the kernel shows under /sys and /proc."""

from pathlib import Path


def read_setting(path: Path) -> str:
    """Return the text of a kernel's file, or nothing if it has none to give."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
