"""An MPI backend for torch.distributed.

PyTorch loads this package by itself. Programs only name the backend: init_process_group("mpi").
"""

import warnings

__all__ = ["register"]

_is_registered = False


def register() -> None:
    """Make "mpi" this package's backend. It starts no MPI and loads no compiled code.

    `import torch` calls this, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
    """
    global _is_registered
    try:
        import torch.distributed as dist

        from pytorch_mpi import settings

        if dist.is_available() and not (_is_registered or settings.wants_builtin_backend()):
            _install()
            _is_registered = True
    except Exception as error:  # Whatever it is, it must not make `import torch` fail.
        warnings.warn(
            f"pytorch-mpi is damaged ({error!r}), so its mpi backend is missing. Reinstall it.",
            stacklevel=2,
        )


def _install() -> None:
    """Where the backend does not fit, only a program that asks for it gets to hear of that."""
    from pytorch_mpi.torch import extension
    from pytorch_mpi.torch.patches import patching

    if not (reason := extension.unavailable_reason()):
        try:
            from pytorch_mpi.torch.patches import compat

            return compat.install()
        except Exception as error:
            reason = extension.explain_misfit(repr(error))
    from pytorch_mpi.torch.patches import refusal

    patching.apply(refusal.patches(reason))
