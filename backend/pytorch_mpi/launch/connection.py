"""The launcher's line to the agent on one node: a pipe, ssh or srun."""

import io
import os
import queue
import shlex
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pytorch_mpi.errors import CommandError
from pytorch_mpi.hosts import Host
from pytorch_mpi.launch import machine, protocol, variables
from pytorch_mpi.launch.protocol import Message

SSH_OPTIONS = ("-oBatchMode=yes", "-oConnectTimeout=8")
# Keeps an idle line open through routers, and gives a dead one up after ten minutes.
_KEEP_ALIVE = ("-oServerAliveInterval=60", "-oServerAliveCountMax=10")
_AGENT = machine.command_for_module("pytorch_mpi.launch.agent")


def is_in_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def remote_shell(host: Host) -> list[str]:
    """Return the words that run one more word there, as a line for the shell."""
    if is_in_slurm_job():
        one_task = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={host.name}")
        step = ("--overlap", "--mpi=none", f"--export={','.join(_names_for_srun())}", "--chdir=/")
        return ["srun", *one_task, *step, "/bin/sh", "-c"]
    port = [f"-p{host.port}"] if host.port else []
    return ["ssh", "-Tx", *SSH_OPTIONS, *_KEEP_ALIVE, *port, "--", host.login]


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
    def __init__(self, host: Host | None) -> None:
        """Start the agent on that host, or on this machine."""
        command = [*remote_shell(host), f"exec {shlex.join(_AGENT)}"] if host else _AGENT
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                # Out of Ctrl-C's reach, since it is needed to end the job.
                start_new_session=True,
            )
        except OSError as error:
            raise cannot_start(command[0], error) from None
        # The latest lines that were not the agent's.
        self.other_output: deque[str] = deque(maxlen=20)
        # What the agent has told without being asked.
        self.has_failed_rank = self.has_stopped = False
        self.rank_status: int | None = None
        self.usage: dict[int, Message] = {}
        self.health: list[Any] = []
        self._answers: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def send(self, request: Message) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(protocol.encode(request))

    def receive(self, deadline: float) -> Message | None:
        """Return None if the agent has gone, or does not answer in time."""
        try:
            return self._answers.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            return None

    def close_stdin(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def wait_or_kill(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._process.kill()

    def _read(self) -> None:
        assert isinstance(self._process.stdout, io.RawIOBase)
        for line in io.BufferedReader(self._process.stdout):
            message = protocol.decode(line)
            if message is None:
                self.other_output.append(line.decode(errors="replace").strip())
            elif "failed" in message:
                self.rank_status = self.rank_status or message["failed"]
                self.has_failed_rank = True
            elif "stopped" in message:
                self.has_stopped = True
            elif "usage" in message:
                usage: Message = message["usage"]
                earlier = self.usage.get(usage["rank"], usage)
                self.usage[usage["rank"]] = max(usage, earlier, key=lambda each: each["seconds"])
            elif "health" in message:
                self.health = message["health"]
            else:
                self._answers.put(message)
        self._process.wait()
        self._answers.put(None)


def close_all(connections: Collection[Connection]) -> None:
    for connection in connections:
        connection.close_stdin()
    deadline = time.monotonic() + 1
    for connection in connections:
        connection.wait_or_kill(deadline)
