"""Installs the pinned builders and the emulator into the user's cache, on first use."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from mpiforge import progress
from mpiforge.base import conda, files

_RATTLER_BUILD = "rattler-build ==0.63.0"
BUILDERS = ("rattler-build", "conda-build")
_PINS = {
    "rattler-build": (_RATTLER_BUILD,),
    "conda-build": ("conda-build ==26.3.0", "conda ==26.7.3", "python 3.12.*", _RATTLER_BUILD),
    "qemu-execve-aarch64": ("qemu-execve-aarch64 ==10.2.2", "sysroot_linux-aarch64 2.39.*"),
}
# Variables, since conda-build passes no such options on to rattler-build.
BUILDER_ENVIRONMENT = {
    "RATTLER_BUILD_LOG_STYLE": "simple",
    "RATTLER_BUILD_COLOR": "never",
    "RATTLER_BUILD_WRAP_LOG_LINES": "false",
    "CONDA_CHANNEL_PRIORITY": "strict",
    "NO_COLOR": "1",
}
_COMPLETE = ".complete"


def provision(tool: str, cache: Path) -> Path:
    """Return the path of a tool's program."""
    return environment(tool, _PINS[tool], cache) / "bin" / tool


def environment(tool: str, pins: Sequence[str], cache: Path) -> Path:
    """Return the prefix in which these packages of conda-forge's are installed."""
    digest = hashlib.sha256(repr((tuple(pins), conda.this_platform())).encode()).hexdigest()[:8]
    prefix = cache / "tools" / f"{tool}-{digest}"
    if not _is_whole(prefix):
        with progress.step(f"install {tool}"), files.locked(prefix.with_suffix(".lock")):
            if not _is_whole(prefix):
                packages = conda.solve(pins, ["conda-forge"], conda.this_platform(), {})
                was_damaged = prefix.exists()
                files.remove_tree(prefix)
                # Its files are hard links into the package cache, which shares their damage.
                conda.install(packages, prefix, conda.this_platform(), check_cache=was_damaged)
                (prefix / _COMPLETE).touch()
    return prefix


def _is_whole(prefix: Path) -> bool:
    """Whether each installed file is there, with the size that the installer noted."""
    try:
        packages = [json.loads(path.read_bytes()) for path in prefix.glob("conda-meta/*.json")]
        return (
            (prefix / _COMPLETE).exists()
            and bool(packages)
            and all(
                (prefix / file["_path"]).stat().st_size == file["size_in_bytes"]
                for package in packages
                for file in package["paths_data"]["paths"]
                # Python rewrites its bytecode, and a later package may write over a file.
                if file["path_type"] == "hardlink"
                and not file["_path"].endswith(".pyc")
                and "original_path" not in file
            )
        )
    except (OSError, ValueError, LookupError):
        return False
