"""Adds our calls to what PyTorch's flight recorder dumps, and reads that recorder's variables."""

import json
import os
import pickle
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pytorch_mpi.torch.patches.patching import Patch

Dump = dict[str, Any]

_DEFAULT_ENTRIES = 2000
_KEPT_SECONDS = 7 * 24 * 3600
# As PyTorch reads them.
_FALSE = ("0", "n", "no", "f", "false")
_PICKLE_PARAMETERS = ("includeCollectives", "includeStackTraces", "onlyActive", "backend")
_JSON_PARAMETERS = ("includeCollectives", "onlyActive", "backend")

_native: ModuleType | None = None


def patches() -> Iterator[Patch]:
    """A PyTorch without the first two gets them. NCCL's exist only where NCCL does."""
    bindings, c10d = torch._C._distributed_c10d, torch.distributed.distributed_c10d
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if name == "_dump_fr_trace" or hasattr(bindings, name):
            yield _adding_ours(bindings, name, pickle, _PICKLE_PARAMETERS)
            yield _adding_ours(bindings, f"{name}_json", json, _JSON_PARAMETERS)
    # Later releases record the calls of every backend that is not listed there.
    if listed := getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", None):
        yield Patch(c10d, "_FR_SELF_RECORDING_BACKENDS", listed | {"mpi"})


def start(native: ModuleType) -> None:
    global _native
    size = _variable("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    native.set_flight_recorder_capacity(int(size) if size.isdecimal() else _DEFAULT_ENTRIES)
    _native = native


def file_prefix(job: str) -> str:
    """Return where a failure writes the records, or nothing if it is not to. Old ones go."""
    if _variable("TORCH_NCCL_DUMP_ON_TIMEOUT").lower() in _FALSE:
        return ""
    chosen = _variable("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    # A folder for each job, since the analyser reads every file that it finds.
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    traces = Path(os.path.expanduser(f"{cache}/pytorch-mpi/traces"))  # noqa: PTH111
    with suppress(OSError):
        for folder in traces.iterdir():
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
    prefix = os.path.expanduser(chosen or f"{traces}/{job}/rank_")  # noqa: PTH111
    return prefix if prefix.startswith("/") else f"{Path.cwd()}/{prefix}"


def _variable(*names: str) -> str:
    return next(filter(None, map(os.getenv, names)), "")


def _adding_ours(owner: object, name: str, codec: ModuleType, parameters: Sequence[str]) -> Patch:
    original = getattr(owner, name, None)

    def dump(*args: Any, **kwargs: Any) -> Any:
        theirs = original(*args, **kwargs) if original else None
        if theirs and not _native:
            return theirs
        call = dict(zip(parameters, args, strict=False)) | kwargs
        # Under that name, PyTorch has our calls a second time if their group also has Gloo.
        whole = codec.loads(theirs) if theirs and call.get("backend") != "mpi" else {}
        whole = _with_ours(whole, call.get("includeCollectives"), call.get("onlyActive"))
        data = codec.dumps(whole)
        return data.encode() if isinstance(data, str) else data

    return Patch(owner, name, dump)


def _with_ours(theirs: Dump, with_entries: bool | None, only_active: bool | None) -> Dump:
    ours: Dump = pickle.loads(_native.dump_flight_recorder()) if _native else {}
    entries = [
        e for e in ours.pop("entries", []) if not (only_active and e["state"] == "completed")
    ]
    whole = ours | theirs | {"pg_config": theirs.get("pg_config", {}) | ours.get("pg_config", {})}
    if with_entries is not False:
        entries += theirs.get("entries", [])
        whole["entries"] = sorted(entries, key=lambda entry: entry["time_created_ns"])
    return whole
