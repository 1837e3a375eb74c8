"""Keeps the collectives that a future's callback starts in the same order on every rank.

The extension runs them right after the future's own collective. That is their place if the callback
was added before the group's next call. One that is added later must come after the calls made in
between, as it does on a rank whose future was already done. PyTorch does not tell a backend when a
callback is added, so the methods that add one are wrapped.

What a callback starts on any other group cannot be kept in order, but is checked: see turns.hpp.
"""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

Method = Callable[..., Any]

# The handle that a future comes from, and through how many calls of `then`.
_handles: WeakKeyDictionary[Any, tuple[Any, int]] = WeakKeyDictionary()
# The group that keeps the calls of a future's callbacks in order, if one does.
_groups: WeakKeyDictionary[Any, int | None] = WeakKeyDictionary()


@functools.cache
def install(native: ModuleType) -> None:
    get_future = dist.Work.get_future

    @functools.wraps(get_future)
    def remembering(work: Any) -> Any:
        future = get_future(work)
        _handles[future] = work, 0
        _groups[future] = native.group_of_collective(work)
        return future

    dist.Work.get_future = remembering
    torch._C.Future.wait = _catching_up(torch._C.Future.wait, native)
    for name in ("then", "add_done_callback"):
        add = _in_order(getattr(torch._C.Future, name), native)
        setattr(torch._C.Future, name, _catching_up(add, native))


def _catching_up(method: Method, native: ModuleType) -> Method:
    """Let a callback find the futures done that were made before it was added."""

    @functools.wraps(method)
    def wrapped(future: Any, *arguments: Any) -> Any:
        if not future.done():
            native.catch_up_with_callback()
        return method(future, *arguments)

    return wrapped


def _in_order(add: Method, native: ModuleType) -> Method:
    def add_in_place(future: Any, callback: Method) -> Any:
        if future not in _handles or future.done():
            return add(future, callback)
        work, depth = _handles[future]
        if place := native.behind_later_calls(work, depth):
            work, depth = place, 0
            result = add(place.get_future(), lambda _: callback(_synchronized(future)))
        else:
            result = add(future, callback)
        if result is not None:
            _handles[result] = work, depth + 1
        return result

    @functools.wraps(add)
    def wrapped(future: Any, callback: Method) -> Any:
        turn = native.CallbackTurn(_groups.get(future))
        result = add_in_place(future, _in_its_turn(callback, turn))
        if result is not None:
            _groups[result] = turn.group
        return result

    return wrapped


def _synchronized(future: Any) -> Any:
    """Make the current streams wait for the future's, as PyTorch does for its own callbacks."""
    if future.done():
        with contextlib.suppress(Exception):  # Its error is for the callback to find.
            future.wait()
    return future


def _in_its_turn(callback: Method, turn: Any) -> Method:
    def run(future: Any) -> Any:
        with turn:
            return callback(future)

    return run
