"""The names under which `collect` keeps files that differ side by side."""

import itertools
import os
from collections.abc import Iterator


def existing(path: str, host: str) -> list[str]:
    """Return the files on this machine of which any may be that host's version."""
    beside = itertools.takewhile(os.path.lexists, _names(path, host))
    return [*filter(os.path.lexists, [path]), *beside]


def free_name(path: str, host: str) -> str:
    return next(itertools.filterfalse(os.path.lexists, _names(path, host)))


def _names(path: str, host: str) -> Iterator[str]:
    # At the end, so that a program which reads all *.safetensors does not find two of one.
    yield f"{path}.{host}"
    for number in itertools.count(2):
        yield f"{path}.{host}.{number}"
