"""Loads the compiled extension, but only into a PyTorch that the backend fits."""

import importlib
from types import ModuleType

import torch

from pytorch_mpi import version
from pytorch_mpi.torch.patches import private_names

_REMEDY = (
    "Reinstall it for this PyTorch: `conda install pytorch-mpi` from a channel built for it, or "
    "`pip install --no-build-isolation --force-reinstall --no-deps ./backend` in mpiforge."
)


def unavailable_reason() -> str | None:
    """Say why using the backend would be unsafe, if it would."""
    if not (build := version.read_build()):
        return f"pytorch-mpi's compiled part is missing. {_REMEDY}"
    built_for = [build.torch, build.torch_revision]
    running = [torch.version.__version__, torch.version.git_version]
    if built_for != running:
        return (
            f"pytorch-mpi was built for PyTorch {_describe(built_for)}, "
            f"but this is PyTorch {_describe(running)}. {_REMEDY}"
        )
    missing = private_names.find_missing()
    return missing and explain_misfit(f"it lacks {missing}")


def explain_misfit(cause: str) -> str:
    return (
        f"pytorch-mpi {version.PROJECT} does not fit PyTorch {torch.version.__version__}: {cause}. "
        "Update mpiforge and build again, or install an earlier PyTorch."
    )


def load() -> ModuleType:
    from pytorch_mpi import mpi_installation

    if reason := unavailable_reason():
        raise RuntimeError(reason)
    try:
        with mpi_installation.keeping_a_loaded_mpi_in_place():
            return importlib.import_module("pytorch_mpi._C")
    except ImportError as error:
        raise RuntimeError(f"pytorch-mpi cannot be loaded: {error}. {_REMEDY}") from error


def _describe(version_and_revision: list[str]) -> str:
    return ", revision ".join(part[:24] for part in version_and_revision if part != "Unknown")
