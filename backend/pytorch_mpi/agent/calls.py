"""The agent's side of its connection."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import Answer, Call, Record

P = ParamSpec("P")
T = TypeVar("T")

_functions: dict[str, Callable[..., object]] = {}


def remote(function: Callable[P, T]) -> Callable[P, Call[T]]:
    """Calling it then gives a Call for an agent to run, so mypy checks both ends."""
    _functions[function.__name__] = function
    bind = inspect.signature(function).bind
    return lambda *args, **kwargs: Call(function.__name__, bind(*args, **kwargs).args)


def answer(call: Call[Any]) -> None:
    tell(Answer(call.name, _functions[call.name](*call.arguments)))


def tell(message: Record) -> None:
    with suppress(BrokenPipeError):
        sys.stdout.buffer.write(protocol.encode(message))
        sys.stdout.buffer.flush()


def in_background(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
