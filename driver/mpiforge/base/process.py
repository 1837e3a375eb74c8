"""The only code that starts programs."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mpiforge.errors import MpiforgeError

Command = Sequence[str | Path]

# Waits for its input to close, which also happens when mpiforge is killed, and then ends its
# process group. TERM comes first so that a launcher can take its own children along. psutil could
# not do this, since no Python code runs after a kill -9.
_WATCHDOG = "trap '' TERM; read -r _; kill -TERM 0; sleep 1; kill -KILL 0"


def capture(
    command: Command, *, env: Mapping[str, str] | None = None, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a short program and return what it printed."""
    try:
        return subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise MpiforgeError(f"{command[0]} gave no answer in {timeout} seconds") from None
    except OSError as error:
        raise MpiforgeError(f"cannot run {command[0]}: {error.strerror}") from None


def stream(
    command: Command,
    on_line: Callable[[str], None],
    *,
    cwd: Path,
    env: Mapping[str, str],
    locks: Sequence[int] = (),
) -> int:
    """Run a long program, handing over each line of its output, and return its exit status.

    Nothing that it starts outlives mpiforge, and the file descriptors in `locks` stay open
    until all of it has ended.
    """
    with _process_group(locks) as group:
        child = subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            preexec_fn=lambda: _enter(group),
        )
        assert child.stdout is not None
        for line in child.stdout:
            on_line(line.rstrip("\n"))
        return child.wait()


def _enter(group: int) -> None:
    os.setpgid(0, group)
    # When memory runs out, mpiforge must be the one that is left to try again.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")


@contextmanager
def _process_group(locks: Sequence[int]) -> Iterator[int]:
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=locks,
        preexec_fn=os.setpgrp,
    )
    try:
        yield watchdog.pid
        with suppress(ProcessLookupError):
            os.killpg(watchdog.pid, signal.SIGKILL)
    finally:
        watchdog.communicate()
