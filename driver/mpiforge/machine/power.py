"""Notices a Jetson that runs below its highest power mode."""

import re
from pathlib import Path

from mpiforge.base.files import read_system_file


def advice(root: Path = Path("/")) -> str | None:
    status = read_system_file(root / "var/lib/nvpmodel/status")
    listing = read_system_file(root / "etc/nvpmodel.conf")
    listed = re.findall(r"(?m)^\s*<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", listing)
    modes = {int(number): name for number, name in listed}
    found = re.search(r"pmode:(\d+)", status)
    if not found or not (current := modes.get(int(found[1]))):
        return None
    # The numbers differ from board to board, so the names decide.
    best = max(modes, key=lambda number: _rank(modes[number]))
    if _rank(current) >= _rank(modes[best]):
        return None
    return (
        f"this board is in power mode {current}, which slows the build. "
        f"`sudo nvpmodel -m {best}` raises it to {modes[best]}."
    )


def _rank(name: str) -> tuple[int, ...]:
    watts, cores = (re.search(rf"(\d+){unit}", name) for unit in ("W", "CORE"))
    return ("MAXN" in name, "SUPER" in name, *(int(n[1]) if n else 0 for n in (watts, cores)))
