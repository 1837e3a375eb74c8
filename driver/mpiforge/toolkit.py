"""Checks a CUDA toolkit of the system's before anything is compiled against it."""

import re
from pathlib import Path

from mpiforge import host
from mpiforge.errors import InputError
from mpiforge.plan import Package


def check(package: Package) -> None:
    variant, target = package.recipe.variant, package.target
    if variant.get("toolkit") != "system" or "cuda_home" not in variant:
        return
    home = Path(variant["cuda_home"])
    if not re.fullmatch(r"[A-Za-z0-9_./+-]+", str(home)):
        raise InputError(
            f"cannot build with a toolkit under {home}",
            "configure scripts break on spaces and special characters.",
            "Pass --cuda-home with a link to it that has a plain path.",
        )
    flavour = home / "targets" / target.variant.get("cuda_target", "")
    if not flavour.is_dir() and flavour.parent.is_dir():
        raise InputError(
            f"the toolkit in {home} is not for {target.id}",
            f"It lacks {flavour}.",
            "Pass --cuda-home with the board's toolkit, or a copy of it.",
        )
    version = host.header_version(flavour) or host.header_version(home)
    if version != target.cuda:
        raise InputError(
            f"{target.id} needs the CUDA {target.cuda} toolkit",
            f"{home} holds CUDA {version}." if version else f"{home} has no include/cuda.h.",
            "Install it and pass --cuda-home, or choose a target with another CUDA version.",
        )
