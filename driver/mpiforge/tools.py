"""Installs the pinned builders into the user's cache, on first use."""

import hashlib
from pathlib import Path

from mpiforge import conda, files, host
from mpiforge.progress import Progress

_RATTLER_BUILD = "rattler-build ==0.63.0"
PINS = {
    "rattler-build": (_RATTLER_BUILD,),
    "conda-build": ("conda-build ==26.3.0", "conda ==26.7.3", "python 3.12.*", _RATTLER_BUILD),
}


def provision(tool: str, cache: Path, progress: Progress) -> Path:
    """Return the path of a tool's program."""
    pins = PINS[tool]
    digest = hashlib.sha256(repr((pins, host.this_platform())).encode()).hexdigest()[:8]
    prefix = cache / "tools" / f"{tool}-{digest}"
    complete = prefix / ".complete"
    if not complete.exists():
        with progress.step(f"install {tool}"), files.locked(prefix.with_suffix(".lock")):
            if not complete.exists():
                files.remove_tree(prefix)
                packages = conda.solve(pins, ["conda-forge"], host.this_platform(), {})
                conda.install(packages, prefix)
                complete.touch()
    return prefix / "bin" / tool
