"""Carries groups for which a program names another backend. They keep that name, as it expects."""

import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from pytorch_mpi import jetson, settings
from pytorch_mpi.torch.patches.patching import Arguments, Patch

_HAS_NCCL = dist.is_available() and dist.is_nccl_available()

_announced: set[str] = set()
# What own_fault() has returned on the job's ranks, as far as this one knows.
faults_heard: list[str] = []


class NamedBackends(NamedTuple):
    """Which backend the program takes ours for, by the device of a tensor."""

    cpu: str = "mpi"
    accelerator: str = "mpi"


def backends_in(spelling: object) -> set[str]:
    """Return {"gloo", "mpi"} for "cpu:gloo,cuda:mpi"."""
    return {part.rpartition(":")[2] for part in str(spelling).lower().split(",")}


def default_backend(call: Arguments) -> Any:
    """Return the backend for this call of init_process_group."""
    from pytorch_mpi.torch import origin

    says_nothing = (
        not (call["backend"] or call["init_method"] or call["store"]) and call["rank"] < 0
    )
    # PyTorch's own choice would then fail for want of RANK.
    return "mpi" if says_nothing and origin.only_mpi_can_connect() else call["backend"]


def named_backends(backend: str | None) -> NamedBackends:
    """Return ("nccl", "nccl") for "nccl". Of "cpu:gloo,cuda:nccl", only what is ours counts."""
    ours = [(device, name) for device, _, name in _parts(backend) if name == "mpi" or _reason(name)]
    cpu = [_family(name) for device, name in ours if device == "cpu"]
    others = [_family(name) for device, name in ours if device != "cpu"]
    return NamedBackends((cpu or others)[0], (others or cpu)[0])


def translate(backend: str | None) -> str | None:
    """Return "cpu:gloo,cuda:mpi" for "cpu:gloo,cuda:nccl", or None if nothing is replaced."""
    named = _parts(backend)
    parts = [(device, colon, "mpi" if _reason(name) else name) for device, colon, name in named]
    if parts == named:
        return None
    return "mpi" if {name for *_, name in parts} == {"mpi"} else ",".join(map("".join, parts))


def names_nccl(backend: str | None) -> bool:
    return any(_family(name) == "nccl" for *_, name in _parts(backend))


def own_fault() -> str | None:
    """Tell the other ranks why this one will not use NCCL, if it will not."""
    return (reason := _own_reason("nccl")) and f"on {os.uname().nodename}, {reason}"


def announce(backend: str | None, rank: int) -> None:
    """Say once what is replaced. Every rank calls it."""
    for *_, name in _parts(backend):
        if _family(name) not in _announced and (reason := _reason(name)):
            _announced.add(_family(name))
            if rank == 0:
                sys.stderr.write(
                    f'pytorch-mpi: the mpi backend carries "{name}", since {reason}.\n'
                )


def announce_other(backend: str | None) -> None:
    """Whoever has used `pytorch-mpi run` would otherwise believe that MPI carries the job."""
    if "PYTORCH_MPI_JOB" in os.environ and settings.replaces() != frozenset():
        names = " and ".join(f'"{name}"' for *_, name in _parts(backend))
        remedy = "For the mpi backend, add `--backend mpi`."
        sys.stderr.write(f"pytorch-mpi: {names} carries this job. {remedy}\n")


def is_nccl_available() -> bool:
    """Check if the NCCL backend is available, or the mpi backend has taken its place."""
    # Not yet under `auto`, since a program that asks first goes on to Gloo, and must keep that.
    chosen = settings.replaces()
    if chosen is None and settings.MIXED_HOSTS in os.environ:
        return True  # Other hosts have NCCL, and all must name the same backend.
    return _HAS_NCCL or "nccl" in (_announced if chosen is None else chosen)


def fill_in_for_nccl() -> Iterator[Patch]:
    """Give a PyTorch without NCCL what programs use once they believe that it has that."""
    if _HAS_NCCL or os.environ.get("PYTORCH_MPI_REPLACES", "").strip().lower() == "none":
        return
    from pytorch_mpi.torch.patches import nccl_bindings

    yield from nccl_bindings.patches(is_nccl_available)


def _parts(backend: str | None) -> list[tuple[str, str, str]]:
    spelling = str(backend or dist.Backend.UNDEFINED).lower()
    if spelling == dist.Backend.UNDEFINED:
        spelling = str(dist.BackendConfig(spelling))
    return [part.rpartition(":") for part in spelling.split(",")]


def _family(name: str) -> str:
    """Newer releases of PyTorch have several names for NCCL."""
    return "nccl" if name in ("nccl2", "nccl-lazy", "nccl-legacy") else name


def _reason(name: str) -> str | None:
    """Say why ours is used for that backend, if it is."""
    reason = _own_reason(name)
    is_open = _family(name) == "nccl" and settings.replaces() is None
    return reason or (faults_heard[0] if is_open and faults_heard else None)


def _own_reason(name: str) -> str | None:
    if (chosen := settings.replaces()) is not None:
        return "PYTORCH_MPI_REPLACES asks for that" if _family(name) in chosen else None
    if _family(name) != "nccl":
        return None
    if not _HAS_NCCL:
        return "this PyTorch has no NCCL"
    return "NCCL does not work on this Jetson" if jetson.fails_nccl() else None
