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
_COMPLETE = ".complete"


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
                packages = conda.solve(pins, ["conda-forge"], host.this_platform(), {})
                was_damaged = prefix.exists()
                files.remove_tree(prefix)
                # Its files are hard links into the package cache, which shares their damage.
                conda.install(packages, prefix, host.this_platform(), check_cache=was_damaged)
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
