"""Checks a CUDA toolkit of the system's before anything is compiled against it."""

from collections.abc import Mapping
from pathlib import Path

from mpiforge.base import files
from mpiforge.config import Target
from mpiforge.errors import InputError
from mpiforge.machine import detection


def check(variant: Mapping[str, str], target: Target) -> None:
    """`variant` holds the keys that one recipe uses."""
    if variant.get("toolkit") != "system" or "cuda_home" not in variant:
        return
    home = Path(variant["cuda_home"])
    if not files.is_plain(home):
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
    version = detection.header_version(flavour) or detection.header_version(home)
    if version != target.cuda:
        raise InputError(
            f"{target.id} needs the CUDA {target.cuda} toolkit",
            f"{home} holds CUDA {version}." if version else f"{home} has no include/cuda.h.",
            "Install it and pass --cuda-home, or choose a target with another CUDA version.",
            f"`mpiforge targets '{target.system}-*'` lists those.",
        )
