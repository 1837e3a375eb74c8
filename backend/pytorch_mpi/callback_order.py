"""Keeps the collectives that a future's callback starts in the same order on every rank.

The extension runs them right after the future's own collective. That is their place if the callback
was added before the group's next call. One that is added later must come after the calls made in
between, as it does on a rank whose future was already done. PyTorch does not tell a backend when a
callback is added, so the methods that add one are wrapped.

What a callback starts on any other group cannot be kept in order, but is checked: see turns.hpp.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

Method = Callable[..., Any]

# The handle that a future comes from, directly or through `then`.
_handles: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@functools.cache
def install(native: ModuleType) -> None:
    get_future = dist.Work.get_future

    @functools.wraps(get_future)
    def remembering(work: Any) -> Any:
        future = get_future(work)
        _handles[future] = work
        return future

    dist.Work.get_future = remembering
    for name in ("then", "add_done_callback"):
        setattr(torch._C.Future, name, _in_order(getattr(torch._C.Future, name), native))


def _in_order(add: Method, native: ModuleType) -> Method:
    @functools.wraps(add)
    def wrapped(future: Any, callback: Method) -> Any:
        callback = _in_its_turn(callback, native)
        work = _handles.get(future)
        if work is None or future.done():
            return add(future, callback)
        if later := native.behind_later_calls(work):
            work, result = later, add(later.get_future(), lambda _: callback(future))
        else:
            result = add(future, callback)
        if result is not None:
            _handles[result] = work
        return result

    return wrapped


def _in_its_turn(callback: Method, native: ModuleType) -> Method:
    turn = native.take_turn()

    def run(future: Any) -> Any:
        outer = native.swap_turn(turn)
        try:
            return callback(future)
        finally:
            native.swap_turn(outer)

    return run
