"""The line to the agent on one host: a pipe, ssh or srun."""

import os
import queue
import shlex
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from pytorch_mpi import interpreter
from pytorch_mpi.cluster import protocol, variables
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.records import Call, Event, Record
from pytorch_mpi.errors import CommandError

# A port that ~/.ssh/config forwards would be taken by the first of our connections.
SSH_OPTIONS = ("-Tx", "-oBatchMode=yes", "-oConnectTimeout=8", "-oClearAllForwardings=yes")
# Keeps an idle line open through routers, and gives a dead one up after ten minutes.
_KEEP_ALIVE = ("-oServerAliveInterval=60", "-oServerAliveCountMax=10")
LOGIN = protocol.encode(Event("login"))
LOGIN_SECONDS = _SENDING_SECONDS = 10
SSH_FAILED = 255
_AGENT = interpreter.command_for_module("pytorch_mpi.agent.main")


def is_in_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def extend_login(host: Host, deadline: float) -> float:
    """For a login that has taken LOGIN_SECONDS. Return the time until which to wait for it.

    It is not slow but waits for input, if one that has none is over at once.
    """
    if is_in_slurm_job():  # srun starts no login shell.
        return deadline
    with suppress(OSError, subprocess.TimeoutExpired):
        command, none = [*remote_shell(host), "true"], subprocess.DEVNULL
        done = subprocess.run(command, stdin=none, stdout=none, stderr=none, timeout=5)
        if done.returncode != SSH_FAILED:
            return time.monotonic() + 1
    return deadline


def remote_shell(host: Host, *, for_bytes: bool = False) -> list[str]:
    """Return the words that run one more word there, as a line for the shell.

    Unless it is `for_bytes`, srun holds output back until a line ends.
    """
    if is_in_slurm_job():
        one_task = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={host.name}")
        step = ("--overlap", "--mpi=none", f"--export={','.join(_names_for_srun())}", "--chdir=/")
        return ["srun", *["--unbuffered"] * for_bytes, *one_task, *step, "/bin/sh", "-c"]
    port = [f"-p{host.port}"] if host.port else []
    return ["ssh", *SSH_OPTIONS, *_KEEP_ALIVE, *port, "--", host.login]


def after_login(command: Sequence[str]) -> str:
    """Return a line for any shell. Until it has printed LOGIN, a start-up file may take input."""
    return f"echo '{LOGIN.decode().strip()}'; exec {shlex.join(command)}"


def _names_for_srun() -> list[str]:
    """In srun's list, ALL and NONE are no names. It adds Slurm's own variables by itself."""
    names = filter(variables.is_plain_name, os.environ.keys() - variables.kept_from_slurm().keys())
    return sorted(name for name in names if name.upper() not in ("ALL", "NONE", "NIL"))


def cannot_start(program: str, error: OSError) -> CommandError:
    return CommandError(
        f"cannot start {program}, which reaches the other hosts: {error.strerror}",
        "Install it, or put it on PATH. Debian's package of ssh is openssh-client.",
    )


class Connection:
    def __init__(
        self, host: Host | None, first: Call[Any], stderr: int | None = subprocess.STDOUT
    ) -> None:
        """Start the agent on that host, or on this machine, and make the first call."""
        line = after_login(_AGENT)
        command = [*remote_shell(host), line] if host else ["/bin/sh", "-c", line]
        # Unlike a pipe, a socket can be written to with a time-out.
        self.stdin, its_end = socket.socketpair()
        self.stdin.settimeout(_SENDING_SECONDS)
        try:
            self._process = subprocess.Popen(
                command,
                stdin=its_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=stderr,
                # Out of Ctrl-C's reach, since it is needed to end the job.
                start_new_session=True,
            )
        except OSError as error:
            raise cannot_start(command[0], error) from None
        finally:
            its_end.close()
        # The latest lines that were not the agent's.
        self.other_output: deque[str] = deque(maxlen=20)
        # On Python 3.10, a SimpleQueue can wait for ever once its time-out has passed.
        self._messages: queue.Queue[Record] = queue.Queue()
        threading.Thread(target=self._follow, args=[first], daemon=True).start()

    def send(self, call: Call[Any]) -> None:
        """A failure shows when no answer comes."""
        with suppress(OSError):
            self.stdin.sendall(protocol.encode(call), socket.MSG_NOSIGNAL)

    def receive(self, deadline: float) -> Record | None:
        try:
            return self._messages.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            return None

    def wait_or_kill(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._process.kill()

    def _follow(self, first: Call[Any]) -> None:
        reader = threading.Thread(target=self._read, args=[first], daemon=True)
        reader.start()
        status = self._process.wait()
        # Another process may hold the pipe open, such as a master of ssh's.
        reader.join(1)
        self._messages.put(Event("closed", status))

    def _read(self, first: Call[Any]) -> None:
        for line in self._process.stdout or ():
            if isinstance(message := protocol.decode(line), Record):
                if message == Event("login"):
                    self.send(first)
                self._messages.put(message)
            else:
                self.other_output.append(line.decode(errors="replace").strip())


def close_all(connections: Collection[Connection]) -> None:
    for connection in connections:
        connection.stdin.close()
    deadline = time.monotonic() + 1
    for connection in connections:
        connection.wait_or_kill(deadline)
