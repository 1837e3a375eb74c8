"""What a recipe asks of the machine that builds it, under `extra`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mpiforge.errors import InputError

_UNITS = {"m": 1 << 20, "g": 1 << 30}


@dataclass(frozen=True)
class ResourceRequirements:
    # Enough for most C and C++. Where it is not, the build is tried again with fewer jobs.
    memory_per_job: int = 512 << 20
    # The least with which one job gets through.
    memory: int = 0
    disk: int = 0
    cross_builds: bool = True
    # What it takes from the system, each with the globs of which one must find a file.
    system_files: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def read_resources(extra: Mapping[str, Any], recipe: Path) -> ResourceRequirements:
    sizes = {
        key: _size(f"{recipe}: extra.{key}", extra[key])
        for key in ("memory_per_job", "memory", "disk")
        if extra.get(key)
    }
    files = extra.get("system_files") or {}
    if not isinstance(files, Mapping):
        raise InputError(
            f"{recipe}: extra.system_files is not a mapping", "Write NAME: GLOB on each line."
        )
    return ResourceRequirements(
        cross_builds=str(extra.get("cross_builds")).lower() != "false",
        system_files={name: tuple(str(globs).split()) for name, globs in files.items() if globs},
        **sizes,
    )


def _size(where: str, value: object) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([mg])(?:i?b)?", str(value).strip().lower())
    if not found or not (size := round(float(found[1]) * _UNITS[found[2]])):
        raise InputError(f"{where} is not a size: {value}", "Write it like 2 GiB or 500 MiB.")
    return size


def in_words(size: int) -> str:
    return f"{size / _UNITS['g']:.1f} GiB" if size >= _UNITS["g"] else f"{size >> 20} MiB"
