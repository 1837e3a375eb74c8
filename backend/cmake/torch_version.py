"""Gives scikit-build-core the package's version, which is that of the PyTorch it is built for."""

import os
from importlib import metadata


def dynamic_metadata(field: str, settings: object = None) -> str:
    """Return PyTorch's version. A cross build states it in PYTORCH_MPI_BUILD_VERSION."""
    if stated := os.environ.get("PYTORCH_MPI_BUILD_VERSION"):
        return stated
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise SystemExit(
            "pytorch-mpi is compiled against the installed PyTorch, and found none. "
            "Install PyTorch first, and build with `pip install --no-build-isolation`."
        ) from None
