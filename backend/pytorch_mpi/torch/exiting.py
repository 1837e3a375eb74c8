"""Tells MPI how this process ends, where Python runs no exit handler or is slow to exit."""

import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

# After an uncaught exception, exit handlers and other threads get this long.
_TIME_TO_EXIT = timedelta(seconds=1)


def install(native: ModuleType) -> None:
    _end_job_on_uncaught_exception(native)
    _finalize_before_skipping_exit_handlers(native)


def _end_job_on_uncaught_exception(native: ModuleType) -> None:
    """A failed rank ends the job when it exits, but a thread or mpi4py can keep it from exiting."""
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous_hook(kind, error, trace)
        if not (sys.flags.inspect or hasattr(sys, "ps1")):
            native.end_job_after(_TIME_TO_EXIT, f"uncaught {kind.__name__}")

    sys.excepthook = hook


def _finalize_before_skipping_exit_handlers(native: ModuleType) -> None:
    """MPI would take os._exit and os.exec* for a crash, and kill ranks that are still at work.

    A process that multiprocessing has forked always leaves by os._exit.
    """

    def finalize(status: int) -> None:
        native.prepare_for_exit()
        native.finish(status)

    def before_exit(status: int) -> None:
        finalize(operator.index(status) & 0xFF)

    def before_exec(path: str | bytes | int, *_: Any, **__: Any) -> None:
        # os.execvp tries each folder of PATH, and a program may go on after a failed exec.
        file = Path(f"/proc/self/fd/{path}" if isinstance(path, int) else os.fsdecode(path))
        if os.access(file, os.X_OK) and file.is_file():
            finalize(0)

    _call_before("_exit", before_exit)
    # The other forms of exec call these two.
    _call_before("execv", before_exec)
    _call_before("execve", before_exec)


def _call_before(name: str, hook: Callable[..., None]) -> None:
    """Wrap that function of `os`, also in the modules that have imported it by name."""
    original = getattr(os, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    if original in os.supports_fd:
        os.supports_fd.add(wrapped)
    for module in list(sys.modules.values()):
        # Asking a lazy module for an attribute would load it.
        if inspect.getattr_static(module, name, None) is original:
            setattr(module, name, wrapped)
