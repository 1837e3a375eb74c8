"""Whether the packages' tests get the GPU, and the way past one that fails there."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mpiforge import progress
from mpiforge.base import files
from mpiforge.config import Target
from mpiforge.errors import StepError
from mpiforge.machine import gpu_access
from mpiforge.settings import Settings

# A test section prints this line once it has used a GPU.
_MARK = "mpiforge: tested on a GPU"


@dataclass(frozen=True)
class GpuTests:
    are_on: bool

    @classmethod
    def choose(cls, settings: Settings) -> "GpuTests":
        if settings.no_gpu_tests:
            return cls(are_on=False)
        if refusal := gpu_access.refusal():
            progress.warn(f"{refusal} Until then, the tests run without the GPU.")
        return cls(are_on=not refusal)

    @property
    def variables(self) -> dict[str, str]:
        """CUDA itself heeds this, so it also holds for recipes that know nothing of mpiforge."""
        return {} if self.are_on else {"CUDA_VISIBLE_DEVICES": ""}

    def for_builder(self, scratch: Path) -> list[str]:
        """Return folders to put first on PATH. The builder drops variables, but runs bash."""
        if self.are_on:
            return []
        command = [
            "env",
            *map("=".join, self.variables.items()),
            shutil.which("bash") or "/bin/bash",
        ]
        bash = scratch / "without-gpu/bash"
        files.write_text(bash, f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        bash.chmod(0o755)
        return [str(bash.parent)]

    def level(self, output: list[str]) -> str:
        return "gpu-tested" if self.are_on and _MARK in output else "tested"

    @contextmanager
    def naming_the_way_past(self, target: Target) -> Iterator[None]:
        try:
            yield
        except StepError as error:
            if self.are_on and target.is_native and (target.gpu_archs or gpu_access.devices()):
                error.details += (
                    "If the GPU is the cause, --no-gpu-tests goes on without it, and records the "
                    "level `tested`. `pytorch-mpi doctor` then says more.",
                )
            raise
