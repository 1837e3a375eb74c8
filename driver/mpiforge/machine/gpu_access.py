"""Whether this user may open the device files through which CUDA reaches the GPU."""

import os
from pathlib import Path

_DEVICES = ("nvidiactl", "nvidia-uvm", "nvmap", "nvhost-ctrl-gpu", "nvgpu/igpu0/ctrl")


def devices(root: Path = Path("/")) -> list[Path]:
    found = [path for name in _DEVICES for path in root.glob(f"dev/{name}")]
    # Only on a Jetson does CUDA need these, which elsewhere may be another maker's.
    return found + (sorted(root.glob("dev/dri/renderD*")) if root / "dev/nvmap" in found else [])


def refusal(root: Path = Path("/")) -> str:
    """Return the cause and the remedy, or nothing if all are open. Some are never writable."""
    closed = [path for path in devices(root) if not os.access(path, os.R_OK)]
    if not closed:
        return ""
    # By number, since a container need not know the host's groups by name.
    groups = ",".join(str(gid) for gid in sorted({path.stat().st_gid for path in closed} - {0}))
    remedy = (
        f"Join the owning groups with `sudo usermod -aG {groups} $USER` and log in again, or give "
        "them to a container with --group-add."
        if groups
        else "Only root may. Give the files to a group of yours with a udev rule."
    )
    return f"this user may not open {', '.join(map(str, closed))}, so CUDA cannot start. {remedy}"
