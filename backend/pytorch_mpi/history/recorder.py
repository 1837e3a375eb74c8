"""Keeps the record and the log of the job that this process runs."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from pytorch_mpi.history import log, registry
from pytorch_mpi.history.registry import Job, Rank, State
from pytorch_mpi.jobs.printing import Chunk
from pytorch_mpi.jobs.supervision import Outcome
from pytorch_mpi.jobs.supervisor import Phase

_SAVE_EVERY_SECONDS = 2
_STATES: Mapping[Phase, State] = {
    Phase.RUNNING: "running",
    Phase.ANNOUNCING: "stopping",
    Phase.SAVING: "stopping",
}


def describe(name: str, hosts: Sequence[str], shared: Sequence[str]) -> Job:
    """The program's arguments are left out, since they may hold a secret."""
    return Job(
        number=0,
        name=name,
        state="starting",
        hosts=list(hosts) or [socket.gethostname()],
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        folder=str(Path.cwd()),
        shared=list(shared),
        launcher=socket.gethostname(),
        pid=os.getpid(),
    )


class Recorder:
    """A job goes on without its record, if that cannot be written."""

    def __init__(self, secrets: Mapping[str, str], on_error: Callable[[OSError], None]) -> None:
        """`on_error` is told only of the first."""
        self.job = Job(0)
        longest_first = sorted(secrets.items(), key=lambda item: -len(item[1]))
        self._secrets = [(os.fsencode(text), os.fsencode(f"${n}")) for n, text in longest_first]
        self._on_error, self._has_failed = on_error, False
        self._log: log.Writer | None = None
        self._attempt: Outcome | None = None
        self._started, self._saving = time.monotonic(), threading.Lock()

    @contextmanager
    def recording(self, job: Job, *, is_name_chosen: bool) -> Iterator[None]:
        is_over = threading.Event()

        def keep_saving() -> None:
            while not is_over.wait(_SAVE_EVERY_SECONDS):
                self._save()

        with ExitStack() as stack:
            with self._tolerating_errors():
                self.job = stack.enter_context(
                    registry.entering(job, is_name_chosen=is_name_chosen)
                )
                self._log = log.Writer(registry.folder_of(self.job.number))
            threading.Thread(target=keep_saving, daemon=True).start()
            stack.callback(is_over.set)
            yield

    def write(self, chunk: Chunk) -> None:
        data = chunk.data
        for value, name in self._secrets:
            data = data.replace(value, name)
        if self._log:
            with self._tolerating_errors():
                self._log.write(chunk._replace(data=data))

    def observe(self, attempt: Outcome, phase: Phase) -> None:
        if self._attempt and attempt is not self._attempt:
            self.job = replace(self.job, restarts=self.job.restarts + 1)
        self._attempt = attempt
        if (state := _STATES.get(phase, self.job.state)) != self.job.state:
            self.enter(state)

    def enter(self, state: State, status: int | None = None) -> None:
        self.job = replace(self.job, state=state, status=status)
        self._save()

    def _save(self) -> None:
        with self._saving:
            job = replace(self.job, seconds=round(time.monotonic() - self._started, 1))
            if attempt := self._attempt:
                hosts = [node.name for node in attempt.layout.ranks]
                job = replace(
                    job,
                    hosts=hosts,
                    ranks=list(_describe_ranks(attempt)),
                    was_out_of_time=attempt.was_out_of_time,
                )
            if self._log:
                with self._tolerating_errors():
                    registry.save(job)

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_first, self._has_failed = not self._has_failed, True
            if is_first:
                self._on_error(error)


def _describe_ranks(attempt: Outcome) -> Iterator[Rank]:
    for rank, node in enumerate(attempt.layout.by_rank):
        memory, health = attempt.memory.get(rank), attempt.health.get(node)
        _, usage = attempt.usage.get(rank, (None, None))
        end = attempt.exits.get(rank)
        yield Rank(
            rank,
            node.name,
            memory.bytes if memory else None,
            memory.peak_bytes if memory else None,
            health.celsius if health else None,
            round(usage.waiting + usage.transferring, 3) if usage else None,
            end.status if end else None,
            bool(end and end.is_for_memory),
        )
