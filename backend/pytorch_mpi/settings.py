"""The PYTORCH_MPI_* variables."""

import ipaddress
import os
from collections.abc import Sequence
from typing import NamedTuple

NETWORK = "PYTORCH_MPI_NETWORK"
# The launcher sets it if only some hosts are Jetsons.
MIXED_HOSTS = "PYTORCH_MPI_MIXED_HOSTS"
GRADIENTS = "PYTORCH_MPI_GRADIENTS"
GRADIENTS_CHOICES = ("exact", "compressed")
# The launcher sets it if ranks are to time their training steps.
TIME_STEPS = "PYTORCH_MPI_TIME_STEPS"
_GRADIENT_RANK = "PYTORCH_MPI_GRADIENT_RANK"
_GRADIENT_RANK_RANGE = range(1, 1025)
_CHUNK_BYTES_RANGE = range(16, (1 << 30) + 1)


class Settings(NamedTuple):
    chunk_bytes: int | None  # None for `auto`.
    device_path: str
    log: bool
    device_wait: str = "host"

    def shared(self) -> dict[str, str]:
        """Return the variables that must be the same on every rank."""
        return {
            "PYTORCH_MPI_CHUNK_BYTES": str(self.chunk_bytes or "auto"),
            "PYTORCH_MPI_DEVICE_PATH": self.device_path,
            GRADIENTS: gradients(),
            _GRADIENT_RANK: str(gradient_rank() or "auto"),
        }


def wants_builtin_backend() -> bool:
    return os.environ.get("PYTORCH_MPI_BACKEND") == "builtin"


def compression() -> str:
    """Return the setting for a group that is made now. The extension compares the members'."""
    return _choice("PYTORCH_MPI_COMPRESSION", ("auto", "off", "lossless", "bfloat16", "int8"))


def gradients() -> str:
    return _choice(GRADIENTS, GRADIENTS_CHOICES)


def gradient_rank() -> int | None:
    """Return None for `auto`."""
    rank = _number(_GRADIENT_RANK, _GRADIENT_RANK_RANGE, "a number")
    return None if rank is None else rank + rank % 2  # A byte holds two columns.


def replaces() -> frozenset[str] | None:
    """Return the backends that ours is to carry, or None for `auto`."""
    value = os.environ.get("PYTORCH_MPI_REPLACES", "")
    names = frozenset(value.lower().replace(",", " ").split())
    if names <= {"auto"}:
        return None
    if not (names == {"none"} or names <= {"nccl", "gloo"}):
        raise ValueError(
            f"PYTORCH_MPI_REPLACES is {value!r}. Set it to auto, none, nccl, gloo or nccl,gloo, "
            "or unset it."
        )
    return names - {"none"}


def network() -> str | None:
    wanted = os.environ.get(NETWORK) or None
    try:
        if wanted and "/" in wanted:
            ipaddress.IPv4Network(wanted, strict=False)
    except ValueError:
        raise RuntimeError(
            f"{NETWORK} is {wanted!r} on {os.uname().nodename}. Set it to an interface's name or "
            "to a subnet such as 10.0.0.0/24, or unset it."
        ) from None
    return wanted


def read() -> Settings:
    """Return this process's settings, or raise ValueError for the first bad one."""
    _choice("PYTORCH_MPI_BACKEND", ("pytorch-mpi", "builtin"))
    _choice("PYTORCH_MPI_SHARED_MEMORY", ("1", "0"))  # The extension reads it for each group.
    compression()
    replaces()
    gradients()
    gradient_rank()
    return Settings(
        chunk_bytes=_number("PYTORCH_MPI_CHUNK_BYTES", _CHUNK_BYTES_RANGE, "a number of bytes"),
        device_path=_choice("PYTORCH_MPI_DEVICE_PATH", ("staged", "direct")),
        log=_choice("PYTORCH_MPI_LOG", ("0", "1")) == "1",
        device_wait=_choice("PYTORCH_MPI_DEVICE_WAIT", ("host", "stream")),
    )


def require_agreement(values_by_rank: Sequence[dict[str, str]]) -> None:
    """Raise ValueError if some rank's variables differ from rank 0's."""
    for rank, values in enumerate(values_by_rank):
        for name, first in values_by_rank[0].items():
            if values[name] != first:
                raise ValueError(
                    f"{name} is {first} on rank 0 but {values[name]} on rank {rank}. "
                    f"Give every rank the same value, as in `mpirun -x {name}={first}`."
                )


def _choice(name: str, choices: tuple[str, ...]) -> str:
    """Return the variable's value. The first choice is the default."""
    value = os.environ.get(name) or choices[0]
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Set it to {' or '.join(choices)}, or unset it.")
    return value


def _number(name: str, allowed: range, kind: str) -> int | None:
    """Return None for `auto`, which is the default."""
    value = os.environ.get(name) or "auto"
    if value == "auto":
        return None
    if not (value.isdecimal() and int(value) in allowed):
        raise ValueError(
            f"{name} is {value!r}. Set it to {kind} from {allowed[0]} to {allowed[-1]}, "
            "or unset it."
        )
    return int(value)
