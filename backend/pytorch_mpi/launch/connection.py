"""The launcher's line to the agent on one node: a pipe, ssh or srun."""

import os
import queue
import shlex
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from pytorch_mpi.errors import CommandError
from pytorch_mpi.hosts import Host
from pytorch_mpi.launch import machine, protocol
from pytorch_mpi.launch.protocol import Message

SSH_OPTIONS = ("-oBatchMode=yes", "-oConnectTimeout=8")
# Keeps an idle line open through routers, and gives a dead one up after ten minutes.
_KEEP_ALIVE = ("-oServerAliveInterval=60", "-oServerAliveCountMax=10")
_AGENT = machine.command_for_module("pytorch_mpi.launch.agent")


def is_in_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def _agent_command(host: Host | None) -> list[str]:
    if host is None:
        return list(_AGENT)
    if is_in_slurm_job():
        one_task = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={host.name}")
        return ["srun", *one_task, "--overlap", "--mpi=none", "--export=ALL", "--chdir=/", *_AGENT]
    port = [f"-p{host.port}"] if host.port else []
    return ["ssh", "-Tx", *SSH_OPTIONS, *_KEEP_ALIVE, *port, "--", host.login, shlex.join(_AGENT)]


class Connection:
    def __init__(self, host: Host | None) -> None:
        """Start the agent on that host, or on this machine."""
        command = _agent_command(host)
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
            raise CommandError(
                f"cannot start {command[0]}, which reaches the other hosts: {error.strerror}",
                "Install it, or put it on PATH. Debian's package of ssh is openssh-client.",
            ) from None
        # The latest lines that were not the agent's.
        self.other_output: deque[str] = deque(maxlen=20)
        self._has_failed_rank = False
        self.rank_status: int | None = None
        self._answers: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    @property
    def has_failed(self) -> bool:
        return self._has_failed_rank or self.exit_status is not None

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
        assert self._process.stdout
        for line in self._process.stdout:
            message = protocol.decode(line)
            if message is None:
                self.other_output.append(line.decode(errors="replace").strip())
            elif "failed" in message:
                self.rank_status = self.rank_status or message["failed"]
                self._has_failed_rank = True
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
