"""A line to the shell of a host, which may have neither Python nor rsync."""

import os
import secrets
import select
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pytorch_mpi.cluster import connection, connection_errors
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import sanitize

_HEARTBEAT_SECONDS = 20
_SLOW_LOGIN_SECONDS = 50
# It runs scripts, each of which follows a line with its size. An empty line is a heartbeat, without
# which it ends, so that a launcher that has lost power does not keep the host locked.
_SERVE = (
    "LC_ALL=C; export LC_ALL; trap exit HUP INT PIPE TERM; "
    f"while size=$(timeout {6 * _HEARTBEAT_SECONDS} sh -c 'read -r n && echo $n'); do "
    'test -z "$size" && continue; script=$(head -c "$size"); eval "$script" </dev/null; done'
)
MAKE_ROOM = (
    "Make room there, and sync again. Earlier syncs may have set files aside in "
    "~/.local/state/pytorch-mpi."
)


class DiskIsFull(CommandError):
    pass


class Processes:
    """Starts programs from any thread, and ends them all when the sync is interrupted."""

    def __init__(self) -> None:
        self._started: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._has_ended = False

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._has_ended:
                raise CommandError("the sync was interrupted", "Run it again.")
            try:
                self._started.append(subprocess.Popen(command, start_new_session=True, **options))
            except OSError as error:
                raise connection.cannot_start(command[0], error) from None
            return self._started[-1]

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
        for process in self._started:
            terminate(process)


def terminate(process: subprocess.Popen[bytes]) -> None:
    """End it with its children."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)


def remote_shell(host: Host) -> list[str]:
    program, *options = connection.remote_shell(host, for_bytes=True)
    # ssh takes an option's first value, and a job waits longer for a host that has gone silent.
    return [program, *["-oServerAliveInterval=10"] * (program == "ssh"), *options]


def words(texts: Iterable[str]) -> str:
    return " ".join(map(shlex.quote, texts))


def each(texts: Iterable[str], command: str) -> str:
    """Return a line that runs the command with these arguments, however many they are."""
    arguments = words(texts)
    return f"printf '%s\\0' {arguments} | xargs -0 {command}" if arguments else ":"


class Shell:
    def __init__(self, host: Host | None, processes: Processes) -> None:
        """None stands for this machine."""
        self.host = host or Host("this machine")
        self.processes = processes
        serve = ["sh", "-c", _SERVE]
        command = [*remote_shell(host), connection.after_login(serve)] if host else serve
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = processes.start(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )
        self._end = secrets.token_hex(16)
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._has_logged_in = not host
        threading.Thread(target=self._beat, daemon=True).start()

    def run(self, script: str, *, lasting: str = ":", patience: float | None = None) -> str:
        """Return what the script prints. It ends at the first command that fails.

        `lasting` comes first, and its functions, variables and traps stay for later scripts.
        """
        if not self._has_logged_in:
            self._read(connection.LOGIN, connection.LOGIN_SECONDS)
            self._has_logged_in = True
        # Because of the outer braces, no part runs of a request that was cut short.
        request = os.fsencode(
            f"{{ {lasting}\n{{ errors=$( {{ set -e\n{script}\n}} 2>&1 >&3); }} 3>&1\n"
            f"printf '%s\\n' \"{self._end}$? ${{errors}}{self._end}.\"; }}"
        )
        self._write(b"%d\n%b" % (len(request), request))
        answer = self._read(f"{self._end}.\n".encode(), patience)
        output, outcome, _ = os.fsdecode(answer).rsplit(self._end, 2)
        status, _, errors = outcome.partition(" ")
        if status != "0":
            raise cannot_write(errors.partition("\n")[0] or f"status {status}")
        return output

    def close(self) -> None:
        """The host's shell then tidies up, and ends."""
        self._closed.set()
        assert self._process.stdin
        if self._writing.acquire(timeout=1):
            with suppress(OSError):
                self._process.stdin.close()
            self._writing.release()

    def wait(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._errors.close()

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        assert self._process.stdin
        with self._writing, suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _read(self, last: bytes, patience: float | None) -> bytes:
        assert self._process.stdout
        answer = bytearray()
        deadline = first = time.monotonic() + (patience or 0)
        readable = select.poll()
        readable.register(self._process.stdout, select.POLLIN)
        while not (answer.endswith(last) if self._has_logged_in else last in answer):
            if not readable.poll(patience and max(0, deadline - time.monotonic()) * 1000):
                if not self._has_logged_in and deadline == first:
                    deadline = connection.extend_login(self.host, first + _SLOW_LOGIN_SECONDS)
                    continue
                terminate(self._process)
                raise self._unreachable(None, [])
            if not (more := os.read(self._process.stdout.fileno(), 1 << 20)):
                raise self._lost()
            answer += more
        return bytes(answer)

    def _lost(self) -> CommandError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        status = self._process.returncode
        terminate(self._process)
        if self._closed.is_set():
            return CommandError("the sync was interrupted", "Run it again.")
        self._errors.seek(0)
        said = os.fsdecode(self._errors.read()).splitlines()
        if status == connection.SSH_FAILED or not self._has_logged_in:
            return self._unreachable(status, said)
        return CommandError(
            f"its shell ended during the sync ({sanitize(' '.join(said[-2:])) or 'no message'})",
            "Sync again. If it ends again, check that `sh` and GNU's coreutils work there.",
        )

    def _unreachable(self, status: int | None, said: list[str]) -> CommandError:
        finding = connection_errors.explain(self.host, status, said, self._has_logged_in)
        return CommandError(finding.cause, finding.remedy)


def cannot_write(said: str) -> CommandError:
    if "No space left on device" in said or "quota exceeded" in said:
        return DiskIsFull(
            f"its disk is full ({sanitize(said)})",
            MAKE_ROOM,
        )
    return CommandError(
        f"it cannot take the files ({sanitize(said)})",
        "Check that you may write to that folder there, and that its disk has room.",
    )
