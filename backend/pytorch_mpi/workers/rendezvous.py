"""Messages between rank 0 and the other workers, through the launcher's store.

The store may hold the keys of a job that torchrun has since restarted, and hosts count restarts
differently. So rank 0 publishes a random name for the job, a worker answers with a random name for
itself, and all else is under those names.
"""

import re
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

from pytorch_mpi import version
from pytorch_mpi.cluster import protocol
from pytorch_mpi.findings import sanitize

T = TypeVar("T")

# The same in every release, so that another one is named and not waited for.
_PREFIX = "pytorch-mpi/1"
_NAME = r"[0-9a-f]{16}"


class Store(Protocol):
    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...


class MalformedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "The job's store holds a message that this pytorch-mpi did not write. Install the same "
            "version on every host, and give each job a MASTER_PORT of its own."
        )


def checked(value: object, pattern: str) -> str:
    if not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)):
        raise MalformedError
    return value


class Rendezvous:
    def __init__(self, store: Store, rank: int, size: int, deadline: float) -> None:
        self._store, self.deadline = store, deadline
        self.rank, self.size = rank, size
        # Empty until this worker knows that rank 0 has heard of it.
        self.job = ""
        self._names = {rank: secrets.token_hex(8)}
        self._counts: Counter[str] = Counter()
        # Each raises if it finds that waiting is in vain.
        self.watchers: list[Callable[[], None]] = []

    def gather(self, greeting: str) -> list[str]:
        """Return every worker's greeting on rank 0, and nothing on the others."""
        if self.rank:
            self._greet(greeting)
            return []
        self.job = self._names[0]
        self._write("job", self.job)
        greetings = {0: greeting}

        def look() -> bool:
            for rank in set(range(self.size)) - greetings.keys():
                if found := self._read(f"{self.job}/greeting/{rank}"):
                    self._names[rank], greetings[rank] = checked(found, f"{_NAME} .*").split(" ", 1)
                    self.send(rank, self.job)
            return len(greetings) == self.size

        self.wait(look, lambda: self._absentees(self.job))
        return [greetings[rank] for rank in range(self.size)]

    def send(self, peer: int, message: object) -> None:
        """One of the two is rank 0."""
        line = self._line(self.rank, peer)
        self._write(f"{line}/{self._counts[line]}", message)
        self._counts[line] += 1

    def poll(self, peer: int) -> Any:
        line = self._line(peer, self.rank)
        message = self._read(f"{line}/{self._counts[line]}")
        self._counts[line] += message is not None
        return message

    def receive(self, peer: int) -> Any:
        return self.wait(lambda: self.poll(peer), lambda: self._absentees(self.job, peer))

    def wait(self, look: Callable[[], T | None], awaited: Callable[[], str]) -> T:
        """It polls, since a store's own wait can be ended neither by Ctrl-C nor by a failure."""
        started = time.monotonic()
        while not (found := look()):
            if self.job and (failure := self._read(f"{self.job}/failure")):
                raise RuntimeError(sanitize(checked(failure, r"(?s).*")))
            for watcher in self.watchers:
                watcher()
            if time.monotonic() > self.deadline:
                raise RuntimeError(f"Starting the mpi backend timed out waiting for {awaited()}.")
            time.sleep(min(0.002 + (time.monotonic() - started) / 50, 0.1))
        return found

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            key = f"{self.job}/failure"
            with suppress(RuntimeError):  # The store may have gone with the rank that failed.
                if self.job and not self._read(key):
                    who = f"Rank {self.rank}, on {socket.gethostname()}, has failed"
                    self._write(key, f"{who}: {error}")
            raise

    def _greet(self, greeting: str) -> None:
        greeted = ""

        def look() -> Any:
            nonlocal greeted
            if (job := self._read("job")) and job != greeted:
                greeted = checked(job, _NAME)
                self._write(
                    f"{greeted}/greeting/{self.rank}", f"{self._names[self.rank]} {greeting}"
                )
            return self.poll(0)

        self.job = checked(self.wait(look, lambda: self._absentees("")), _NAME)

    def _absentees(self, job: str, otherwise: int = 0) -> str:
        ranks = range(1, self.size if job else 0)
        absent = [rank for rank in ranks if not self._read(f"{job}/greeting/{rank}")]
        listed = ", ".join(map(str, absent[:8] or [otherwise])) + ", ..." * (len(absent) > 8)
        return (
            f"rank {listed}. Every worker must make this call, with the same backend and the same "
            "PYTORCH_MPI_REPLACES"
        )

    def _line(self, sender: int, receiver: int) -> str:
        return f"{self._names[sender or receiver]}/{'out' if sender else 'in'}"

    def _write(self, key: str, message: object) -> None:
        self._store.set(
            f"{_PREFIX}/{key}", protocol.encode([version.AGENT_PROTOCOL, message]).decode()
        )

    def _read(self, key: str) -> Any:
        if not self._store.check([f"{_PREFIX}/{key}"]):
            return None
        match protocol.decode(self._store.get(f"{_PREFIX}/{key}")):
            case [version.AGENT_PROTOCOL, message] if message:
                return message
        raise MalformedError
