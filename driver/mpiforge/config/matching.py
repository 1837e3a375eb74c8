"""Conditions in variant files, such as `{system: x86*, torch: ">=2.8,<2.10"}`."""

import operator
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from mpiforge.config.document import Node

_COMPARISON = re.compile(r"\s*(<=|>=|<|>)\s*(\d{1,9}(?:\.\d{1,9})*)\s*")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def version_key(version: str) -> tuple[int, ...]:
    """Order versions by their numbers, so that 3.10 follows 3.9 and 13 equals 13.0."""
    numbers = [int(part) for part in re.findall(r"\d{1,9}", version)]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)


def _fits(value: str | None, pattern: str) -> bool:
    if value is None:
        return False
    if not pattern.startswith(("<", ">")):
        return fnmatchcase(value.lower(), pattern.lower())
    return all(
        _OPERATORS[sign](version_key(value), version_key(bound))
        for sign, bound in _COMPARISON.findall(pattern)
    )


@dataclass(frozen=True)
class Match:
    """Holds when every fact fits one of the patterns given for it."""

    patterns: Mapping[str, tuple[str, ...]]

    def holds(self, facts: Mapping[str, str | None]) -> bool:
        return all(
            any(_fits(facts[name], pattern) for pattern in patterns)
            for name, patterns in self.patterns.items()
        )


def read_match(node: Node, facts: Collection[str]) -> Match:
    node.fields(optional=facts)
    patterns = {}
    for name, given in node.names().items():
        patterns[name] = given.texts()
        if not patterns[name]:
            raise given.error(f"{name} has no value", "Give it one, or remove the key.")
        for pattern in patterns[name]:
            compares = pattern.startswith(("<", ">", "=", "!", "~"))
            if compares and not all(map(_COMPARISON.fullmatch, pattern.split(","))):
                raise given.error(
                    f"cannot read the condition {pattern!r}",
                    'Write a value, a glob, or bounds such as ">=2.8,<2.10".',
                )
    return Match(patterns)
