"""Keeps the collectives that a future's callback starts in the same order on every rank.

A callback holds a position in its group's queue from when it is added: see callbacks/order.hpp in
the extension. PyTorch does not tell a backend of that moment, so the methods that add one are
wrapped. PyTorch also runs a future's callbacks depth first, and a later one would then wait for
the position of an earlier one that cannot run. So each gets a future of its own, its *trigger*,
and those are completed in the order of adding.
"""

import bisect
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

Method = Callable[..., Any]


class _Waiting(NamedTuple):
    callback: Any  # They sort by their positions.
    future: Any
    trigger: Any


class _Backlog:
    """One group's callbacks that have yet to start."""

    def __init__(self) -> None:
        self.waiting: list[_Waiting] = []
        # The futures of later ones need no look, since those will ask for it when they are done.
        self.latest_due: Any = None

    def take_ready(self) -> _Waiting | None:
        due = itertools.takewhile(lambda each: not self.latest_due < each.callback, self.waiting)
        ready = next((each for each in due if each.future.done()), None)
        if ready is None or not ready.callback.may_start():
            return None
        self.waiting.remove(ready)
        return ready


class _Thread(threading.local):
    # The group whose callbacks this thread is starting one after another, while it is in none.
    serves: int | None = None
    # Whether a callback that it adds must run on another thread.
    hands_over = False

    @contextlib.contextmanager
    def serving(self, group: int | None) -> Iterator[None]:
        outer, self.serves = self.serves, group
        try:
            yield
        finally:
            self.serves = outer


# The collective that a future stems from, if its callbacks are kept in order.
_sources: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_backlogs: dict[int, _Backlog] = {}
_lock = threading.RLock()
_thread = _Thread()


@functools.cache
def install(native: ModuleType) -> None:
    future_type = torch._C.Future
    get_future, wait = dist.Work.get_future, future_type.wait
    when_done = future_type.add_done_callback

    @functools.wraps(get_future)
    def remembering(work: Any) -> Any:
        future = get_future(work)
        _sources[future] = native.source_of(work)
        return future

    @functools.wraps(wait)
    def letting_others_run(future: Any) -> Any:
        return wait(future) if future.done() else native.while_blocked(lambda: wait(future))

    dist.Work.get_future = remembering
    future_type.wait = letting_others_run
    for name in ("then", "add_done_callback"):
        setattr(future_type, name, _in_order(getattr(future_type, name), when_done, native))
    native.set_callback_runner(_run_ready)


def then_in_background(future: Any, function: Method) -> Any:
    """If a collective's future is done already, plain `then` runs the function on this thread."""
    _thread.hands_over = True
    try:
        return future.then(function)
    finally:
        _thread.hands_over = False


def _in_order(add: Method, when_done: Method, native: ModuleType) -> Method:
    @functools.wraps(add)
    def wrapped(future: Any, function: Method) -> Any:
        callback = native.Callback(_sources.get(future), future.done() and not _thread.hands_over)
        source = callback.source

        def run(done: Any) -> Any:
            with callback, _thread.serving(None):
                return function(done)

        if callback.holds_position:
            trigger = torch._C.Future(source.devices)
            result = add(trigger, lambda _: run(_synchronized(future)))
            with _lock:
                backlog = _backlogs.setdefault(source.group, _Backlog())
                bisect.insort(backlog.waiting, _Waiting(callback, future, trigger))
                backlog.latest_due = backlog.latest_due or callback
            if _thread.hands_over:
                when_done(future, lambda _: source.run_callbacks_elsewhere())
            else:
                when_done(future, lambda _: _run_ready(source.group, callback))
        else:
            result = add(future, run)
        if result is not None:
            _sources[result] = source
        return result

    return wrapped


def _run_ready(group: int, due: Any = None) -> None:
    """Run the group's callbacks up to `due`, or all, as far as their futures are done."""
    while True:
        with _lock:
            if not (backlog := _backlogs.get(group)):
                return
            backlog.latest_due = max(backlog.latest_due, due or backlog.waiting[-1].callback)
            # A long chain of `then` would otherwise run out of stack.
            if _thread.serves == group or not (ready := backlog.take_ready()):
                return
            if not backlog.waiting:
                del _backlogs[group]
        with _thread.serving(group):
            ready.trigger.set_result(None)


def _synchronized(future: Any) -> Any:
    """Make the current streams wait for the future's, as PyTorch does for its own callbacks."""
    with contextlib.suppress(Exception):  # Its error is for the callback to find.
        future.wait()
    return future
