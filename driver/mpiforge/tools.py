"""Installs the pinned builders and the emulator into the user's cache, on first use."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from mpiforge import conda, files, host
from mpiforge.progress import Progress

_RATTLER_BUILD = "rattler-build ==0.63.0"
BUILDERS = ("rattler-build", "conda-build")
_PINS = {
    "rattler-build": (_RATTLER_BUILD,),
    "conda-build": ("conda-build ==26.3.0", "conda ==26.7.3", "python 3.12.*", _RATTLER_BUILD),
    "qemu-execve-aarch64": ("qemu-execve-aarch64 ==10.2.2", "sysroot_linux-aarch64 2.39.*"),
}
# Written last. It gives the size of each installed file.
_SIZES = ".complete"


def provision(tool: str, cache: Path, progress: Progress) -> Path:
    """Return the path of a tool's program."""
    return environment(tool, _PINS[tool], cache, progress) / "bin" / tool


def environment(tool: str, pins: Sequence[str], cache: Path, progress: Progress) -> Path:
    """Return the prefix in which these packages of conda-forge's are installed."""
    digest = hashlib.sha256(repr((tuple(pins), host.this_platform())).encode()).hexdigest()[:8]
    prefix = cache / "tools" / f"{tool}-{digest}"
    if not _is_whole(prefix):
        with progress.step(f"install {tool}"), files.locked(prefix.with_suffix(".lock")):
            if not _is_whole(prefix):
                was_damaged = prefix.exists()
                files.remove_tree(prefix)
                packages = conda.solve(pins, ["conda-forge"], host.this_platform(), {})
                # Its files are hard links into the package cache, which shares their damage.
                conda.install(packages, prefix, host.this_platform(), check_cache=was_damaged)
                files.write_text(prefix / _SIZES, json.dumps(_sizes(prefix)))
    return prefix


def _sizes(prefix: Path) -> dict[str, int]:
    paths = (prefix / name for package in conda.installed(prefix) for name in package.files)
    # Python rewrites its bytecode.
    kept = (path for path in paths if path.suffix != ".pyc" and path.is_file())
    return {str(path.relative_to(prefix)): path.stat().st_size for path in kept}


def _is_whole(prefix: Path) -> bool:
    try:
        sizes = json.loads((prefix / _SIZES).read_bytes())
        return all((prefix / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
