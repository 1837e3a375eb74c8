"""Asks the user's Python about itself and its PyTorch."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from mpiforge.base import process
from mpiforge.errors import InputError

_MARK = "mpiforge: "
# It runs in any Python 3, from any folder, and loads no backend that is installed already.
_PROBE = f"""
import json, os, platform, sys, sysconfig
sys.path = [folder for folder in sys.path if folder]
import torch
print("\\n{_MARK}" + json.dumps(dict(
    python="%d.%d" % sys.version_info[:2],
    machine=platform.machine(),
    has_headers=os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")),
    torch=str(torch.__version__),
    cuda=torch.version.cuda,
    is_distributed=torch.distributed.is_available(),
    search_path=sys.path,
)))
"""


@dataclass(frozen=True)
class Interpreter:
    path: Path
    python: str
    machine: str
    has_headers: bool
    torch: str
    cuda: str | None
    is_distributed: bool
    search_path: list[str]


def probe(name: str) -> Interpreter:
    if not (found := shutil.which(os.path.expanduser(name))):  # noqa: PTH111
        raise InputError(
            f"{name} is not a program", "Pass --python with the interpreter that has PyTorch."
        )
    # Not resolved, since a venv's interpreter is a link that knows its venv by its own path.
    path = Path(found).absolute()
    answer = process.capture(
        [path, "-c", _PROBE], env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, timeout=600
    )
    for line in answer.stdout.splitlines():
        if line.startswith(_MARK):
            return Interpreter(path, **json.loads(line.removeprefix(_MARK)))
    raise InputError(
        f"{path} cannot import torch",
        *answer.stderr.strip().splitlines()[-1:],
        "Pass --python with the full path of the interpreter that has PyTorch.",
    )
