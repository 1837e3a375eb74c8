"""The agent's watch over one job on its node."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from pytorch_mpi.launch import processes, protocol
from pytorch_mpi.launch.health import HealthLog
from pytorch_mpi.launch.protocol import Message

_SAMPLE_EVERY_SECONDS = 1


class JobMonitor:
    def __init__(
        self, job: str, variables: list[list[str]], tell_launcher: Callable[[Message], None]
    ) -> None:
        self._job, self._variables, self._tell_launcher = job, variables, tell_launcher
        # mpirun's daemon does not carry the mark. Its start time tells it from a reused id.
        self._daemons: dict[int, bytes | None] = {}
        self._wrappers: set[int] = set()
        self._succeeded = threading.Semaphore(0)
        self._is_over = threading.Event()
        self._stopping = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(protocol.agent_socket(job))
        self._listener.listen(socket.SOMAXCONN)
        _in_background(self._accept_ranks)

    def watch_health(self) -> None:
        def sample() -> None:
            log = HealthLog()
            while True:
                self._tell_launcher({"health": log.sample()})
                if self._is_over.wait(_SAMPLE_EVERY_SECONDS):
                    return

        _in_background(sample)

    def mark_as_stopping(self) -> None:
        self._stopping.bind(protocol.stopping_socket(self._job))

    def pass_on(self, number: int) -> None:
        """Signal the ranks, and tell the launcher when those that handle it have ended."""
        programs = processes.find_recipients(set(self._wrappers), number)
        handlers = {p: processes.start_time(p) for p in programs if processes.handles(p, number)}
        for program in programs:
            with suppress(OSError):
                os.kill(program, number)

        def await_handlers() -> None:
            while processes.still_running(handlers):
                time.sleep(0.05)
            self._tell_launcher({"stopped": True})

        _in_background(await_handlers)

    def have_succeeded(self, ranks: int) -> bool:
        """mpirun has ended, so what the ranks have said is about to be read."""
        return all(self._succeeded.acquire(timeout=2) for _ in range(ranks))

    def finish(self, status: int) -> None:
        """What a successful job leaves running, it means to."""
        self._is_over.set()
        if status != 0:
            processes.kill_all(
                lambda: processes.still_running(self._daemons) + processes.find_marked(self._job)
            )

    def give_up(self) -> NoReturn:
        """For when the launcher cannot ask. Behind a cut link, stdin would stay open for hours."""
        if not self._is_over.is_set():
            self.finish(1)
        os._exit(1)

    def _accept_ranks(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            if (process := protocol.find_own_peer(connection)) is not None:
                _in_background(self._follow, connection, process)
            else:
                connection.close()

    def _follow(self, connection: socket.socket, process: int) -> None:
        """A rank's wrapper stays connected. The backend connects for each report."""
        rank: Message = {}
        with suppress(ConnectionError), connection, connection.makefile("rb") as lines:
            for line in lines:
                rank |= protocol.decode(line) or {}
                if "usage" in rank:
                    self._tell_launcher(rank)
                    return
                if rank.get("status") == 0:
                    self._succeeded.release()
                self._wrappers.add(process)
                self._daemons.setdefault(rank["daemon"], processes.start_time(rank["daemon"]))
                if "status" not in rank:
                    connection.sendall(protocol.encode({"variables": self._variables}))
        self._wrappers.discard(process)
        if rank and rank.get("status") != 0:
            self._tell_launcher({"failed": rank.get("status")})
            # Later than the launcher, which asks for this itself if it can.
            if not self._is_over.wait(protocol.GRACE_SECONDS + 3):
                self.give_up()


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
