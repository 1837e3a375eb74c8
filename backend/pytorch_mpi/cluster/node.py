"""A host whose agent has answered, and the calls to such agents."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.records import Answer, Call, Event, Machine, Record
from pytorch_mpi.errors import CommandError

T = TypeVar("T")

ANSWER_SECONDS = 15
_WORKING_SECONDS = 60


class Line(Protocol):
    def send(self, call: Call[Any]) -> None: ...
    def receive(self, deadline: float) -> Record | None: ...


@dataclass(frozen=True, eq=False)
class Node:
    host: Host
    connection: Line
    machine: Machine

    @property
    def name(self) -> str:
        return self.host.name


def lost(name: str) -> CommandError:
    return CommandError(f"{name} stopped answering", "Check its power and its link, and try again.")


def ask(
    calls: Mapping[Node, Call[T]], on_working: Callable[[Node], None] | None = None
) -> dict[Node, T]:
    """Make these calls, all at once. What is left over from an earlier job is dropped.

    `on_working` is for long work, during which an agent says now and then that it is still at it.
    """
    for node, call in calls.items():
        node.connection.send(call)
    deadline = time.monotonic() + (_WORKING_SECONDS if on_working else ANSWER_SECONDS)
    answers: dict[Node, T] = {}
    for node, call in calls.items():
        while node not in answers:
            match node.connection.receive(deadline):
                case Answer(call.name, value):
                    answers[node] = value
                case Event("working") if on_working:
                    deadline = time.monotonic() + _WORKING_SECONDS
                    on_working(node)
                case None | Event("closed"):
                    raise lost(node.name)
    return answers
