"""Reads YAML that people wrote, keeping each value's spelling and line.

Every scalar stays text, so an unquoted 3.10 is not 3.1 and `no` is not false.
"""

from __future__ import annotations

import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from mpiforge.errors import InputError, suggest

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 32

_TOO_DEEP = f"nested over {MAX_DEPTH} levels deep"
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Node:
    value: str | list[Node] | dict[str, Node] | None
    path: Path
    line: int

    def error(self, problem: str, *remedy: str) -> InputError:
        return InputError(f"{self.path}:{self.line}: {problem}", *remedy)

    def text(self, pattern: str = r"(?s).+", expected: str = "a single value") -> str:
        if not isinstance(self.value, str):
            raise self.error(f"expected {expected}")
        text = self.value.strip()
        if not re.fullmatch(pattern, text):
            raise self.error(f"expected {expected}, not {text[:80]!r}")
        return text

    def optional_text(self, *expectation: str) -> str | None:
        return None if self.value is None else self.text(*expectation)

    def flag(self) -> bool:
        word = self.text(r"(?i)true|yes|on|false|no|off", "true or false")
        return word.lower() in ("true", "yes", "on")

    def items(self) -> list[Node]:
        """Return a list's items. A lone value is a list of one."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def entries(self) -> dict[str, Node]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error("expected `key: value` pairs")
        return self.value

    def names(self) -> dict[str, Node]:
        """Return the entries of a mapping whose keys ignore letter case."""
        lowered: dict[str, Node] = {}
        for key, node in self.entries().items():
            if lowered.setdefault(key.lower(), node) is not node:
                raise node.error(f"{key} is given twice", "Keep one of them.")
        return lowered

    def fields(self, *required: str, optional: Collection[str] = ()) -> dict[str, Node]:
        """Return a mapping's known keys. Those left out are empty nodes."""
        found = self.names()
        known = (*required, *optional)
        for key, node in found.items():
            if key not in known:
                raise node.error(f"unknown key {key[:80]!r}", suggest(key, known))
        for key in required:
            if key not in found or found[key].value is None:
                raise self.error(f"{key!r} is missing", f"Add `{key}:` to this entry.")
        return {key: found.get(key, replace(self, value=None)) for key in known}

    def laid_over(self, base: Node) -> Node:
        """Merge mappings key by key. Any other value replaces the base's."""
        if not (isinstance(self.value, dict) and isinstance(base.value, dict)):
            return self
        merged = dict(base.value)
        spelling = {key.lower(): key for key in merged}
        for key, node in self.value.items():
            known = spelling.get(key.lower())
            merged[known or key] = node.laid_over(merged[known]) if known else node
        return replace(self, value=merged)


def read_text(path: Path) -> str:
    """Decode a file of at most MAX_BYTES, however its editor saved it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB", "Check that it is the right file, or split it.")
    try:
        # The encoding is that of the BOM, or else UTF-8. Line ends become \n.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8", "Save the file as UTF-8.") from None


_Parser: Any = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


class _Loader(_Parser, yaml.composer.Composer):  # type: ignore[misc]
    """libyaml's parser under the composer in Python, since the one in C crashes on deep nesting."""

    check_node, get_node = yaml.composer.Composer.check_node, yaml.composer.Composer.get_node

    def __init__(self, text: str) -> None:
        _Parser.__init__(self, text)
        self.anchors = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        # YAML lets an anchor's name be used again, and PyYAML does not.
        if isinstance(event := self.peek_event(), yaml.ScalarEvent | yaml.CollectionStartEvent):
            self.anchors.pop(event.anchor, None)
        return yaml.composer.Composer.compose_node(self, parent, index)


def load(path: Path) -> Node:
    text = read_text(path)
    try:
        documents = [_convert(root, path, count()) for root in yaml.compose_all(text, _Loader)]
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}", "Check the brackets.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        where = f" at line {error.context_mark.line + 1}" if error.context_mark else ""
        raise InputError(
            f"{path}:{line}: broken YAML: {error.problem}",
            f"This was {error.context}{where}." if error.context else "",
            "Put quotes around a value that starts with *."
            if isinstance(error, yaml.composer.ComposerError)
            else "Check the brackets, quotes and indentation there, and indent with spaces.",
            "The file holds no-break spaces: retype them." if "\xa0" in text else "",
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: broken YAML: {error.reason}", "Save the file as plain UTF-8 text."
        ) from None
    first, *others = [node for node in documents if node.value is not None] or [Node(None, path, 1)]
    if others:
        raise others[0].error("a second YAML document", "Remove the `---` line above it.")
    return first


def _convert(given: yaml.Node, path: Path, values: Iterator[int], depth: int = 0) -> Node:
    """Expand aliases and merge keys, within the limits. `values` counts the nodes."""
    line = given.start_mark.line + 1
    if depth > MAX_DEPTH:
        raise InputError(f"{path}:{line}: {_TOO_DEEP}", "Check the brackets and the aliases.")
    if next(values) >= MAX_VALUES:
        raise InputError(
            f"{path}:{line}: there are over {MAX_VALUES:,} values once the aliases are expanded",
            "Remove aliases that repeat other aliases.",
        )
    if isinstance(given, yaml.ScalarNode):
        return Node(None if not given.style and given.value in _NULLS else given.value, path, line)
    if isinstance(given, yaml.SequenceNode):
        return Node([_convert(item, path, values, depth + 1) for item in given.value], path, line)
    own: dict[str, Node] = {}
    inherited: dict[str, Node] = {}
    for pair in given.value:
        key, value = (_convert(part, path, values, depth + 1) for part in pair)
        name = key.text(expected="a name before the colon")
        if name == "<<":
            for parent in value.items():
                inherited = parent.entries() | inherited
        elif name in own:
            raise key.error(
                f"{name} is given twice", f"Join it with the one at line {own[name].line}."
            )
        else:
            own[name] = replace(value, line=key.line)
    return Node(inherited | own, path, line)
