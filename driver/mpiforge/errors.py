"""Every error that users see. Each says what happened, why, and what to do."""

import difflib
from collections.abc import Iterable


class MpiforgeError(Exception):
    """The work failed."""

    exit_code = 1

    def __init__(self, summary: str, *details: str) -> None:
        super().__init__(summary)
        self.summary = summary
        self.details = tuple(detail for detail in details if detail)

    def __str__(self) -> str:
        lines = (line for detail in self.details for line in detail.splitlines())
        return "\n  ".join([self.summary, *lines])


class InputError(MpiforgeError):
    """An option, a variant file or a recipe is wrong."""

    exit_code = 2


class UnreachableError(MpiforgeError):
    """A source's origin did not deliver, so another origin may be tried."""


class StepError(MpiforgeError):
    """A package's build or tests failed."""


class PackageError(StepError):
    """The same, where it would fail for every target that shares that package."""

    def __init__(self, cause: StepError, fingerprint: str) -> None:
        super().__init__(cause.summary, *cause.details)
        self.fingerprint = fingerprint


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or else all of them."""
    choices = sorted(set(known))
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else ""
