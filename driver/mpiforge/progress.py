"""Tells a front end what is going on. As with `logging`, nothing shows until one is installed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

ShowLine = Callable[[str], None]


class Reporter:
    def step(self, title: str) -> AbstractContextManager[ShowLine]:
        return nullcontext(lambda line: None)

    def say(self, message: str, *, is_warning: bool) -> None:
        pass


reporter = Reporter()


def step(title: str) -> AbstractContextManager[ShowLine]:
    """Time a step. The value takes the step's latest line of output."""
    return reporter.step(title)


def note(message: str) -> None:
    reporter.say(message, is_warning=False)


def warn(message: str) -> None:
    reporter.say(message, is_warning=True)


def megabytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB"
