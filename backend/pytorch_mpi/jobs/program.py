"""Works out what the user means to run."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi import interpreter
from pytorch_mpi.errors import InputError, excerpt


class Program(NamedTuple):
    command: list[str]
    # The file that every node must have, if there is one.
    script: str | None = None
    needs_folder: bool = True


def own_module(name: str, arguments: Sequence[str] = ()) -> Program:
    return Program([*interpreter.command_for_module(name), *arguments], needs_folder=False)


def interpret(words: Sequence[str], *, is_module: bool) -> Program:
    """Python runs a module, or a file that is no program. All else is a command."""
    if not words:
        raise InputError("there is nothing to run", "Name a script: pytorch-mpi run train.py")
    first, *arguments = words
    if is_module:
        return Program([sys.executable, "-m", *words])
    if Path(first).is_file():
        if first.endswith(".py") or not os.access(first, os.X_OK):
            return Program([sys.executable, "--", *words], script=first)
        return Program([str(Path(first).absolute()), *arguments], script=first)
    if shutil.which(first, path=interpreter.programs_folder()) or shutil.which(first):
        return Program(list(words))
    raise InputError(
        f"{excerpt(first)} is neither a file nor a program on PATH",
        "Check the name, and the folder that you are in.",
    )
