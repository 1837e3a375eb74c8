"""How the library tells a front end what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

ShowLine = Callable[[str], None]


class Progress:
    """Reports nothing. The command line overrides it."""

    @contextmanager
    def step(self, title: str) -> Iterator[ShowLine]:
        """Time a step. The value takes the step's latest line of output."""
        yield lambda line: None

    def note(self, message: str) -> None:
        """Say something that is not a step."""

    def warn(self, message: str) -> None:
        """Say something that the user may not expect."""


def megabytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB"
