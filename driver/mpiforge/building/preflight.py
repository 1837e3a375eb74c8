"""Checks that this machine can finish a package, before hours go into it."""

import shutil
from pathlib import Path

from mpiforge.errors import InputError, MpiforgeError
from mpiforge.machine import capacity
from mpiforge.planning.packages import Package
from mpiforge.recipes.resources import in_words
from mpiforge.settings import Settings

MORE_MEMORY = "Close other programs, raise the container's memory limit, or add swap."


def check(package: Package, settings: Settings) -> None:
    recipe, target = package.recipe, package.target
    resources, name = recipe.resources, f"{recipe.name} {recipe.version}"
    if not target.is_native and not resources.cross_builds:
        raise InputError(
            f"{name} cannot be cross-built for {target.id}",
            f"Build it on a {target.platform} machine, or choose another --torch-from.",
        )
    for needed, globs in resources.system_files.items():
        if not any(next(Path("/").glob(pattern.lstrip("/")), None) for pattern in globs):
            raise MpiforgeError(
                f"{name} needs {needed}, which is not installed",
                f"Nothing matches {' or '.join(globs)}.",
                "Install it, or pass --cuda-home with a toolkit that has it.",
            )
    free = capacity.measure()
    if free.memory + free.swap < resources.memory:
        raise MpiforgeError(
            f"{name} needs {in_words(resources.memory)} of memory, even with one job",
            f"{in_words(free.memory)} is free, and {in_words(free.swap)} of swap.",
            MORE_MEMORY,
        )
    room = shutil.disk_usage(settings.cache).free
    # What an earlier try left in the compiler's cache need not be written again.
    if room < resources.disk and room + _size_of(settings.ccache / recipe.name) < resources.disk:
        raise MpiforgeError(
            f"{name} needs {in_words(resources.disk)} of disk",
            f"{settings.cache} has {in_words(room)} free.",
            "Free some space, or pass --cache with a folder on a larger disk.",
        )


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
