"""An MPI backend for torch.distributed.

PyTorch loads this package by itself. Programs only name the backend: init_process_group("mpi").
"""

import warnings

__all__ = ["register"]


def register() -> None:
    """Make "mpi" this package's backend. It starts no MPI and loads no compiled code.

    `import torch` calls this, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
    """
    try:
        from pytorch_mpi import settings, torch_compat

        if not settings.wants_builtin_backend():
            torch_compat.install()
    except Exception as error:  # Whatever it is, it must not make `import torch` fail.
        warnings.warn(
            f"pytorch-mpi does not fit this PyTorch ({error!r}), so its mpi backend is missing. "
            "Reinstall pytorch-mpi for this PyTorch, or uninstall it.",
            stacklevel=2,
        )
