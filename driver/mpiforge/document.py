"""Reads YAML that people wrote, keeping each value's spelling and line.

Every scalar stays text, so an unquoted 3.10 is not 3.1 and `no` is not false.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from mpiforge.errors import InputError, suggest

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 32

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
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
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8", "Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def load(path: Path) -> Node:
    text = read_text(path)
    try:
        return _Composer(path, yaml.parse(text, Loader=_LOADER)).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        where = f" at line {error.context_mark.line + 1}" if error.context_mark else ""
        raise InputError(
            f"{path}:{line}: broken YAML: {error.problem}",
            f"This was {error.context}{where}." if error.context else "",
            "Check the brackets, quotes and indentation there, and indent with spaces.",
            "The file holds no-break spaces: retype them." if "\xa0" in text else "",
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: broken YAML: {error.reason}", "Save the file as plain UTF-8 text."
        ) from None


class _Composer:
    """Builds nodes from parser events, counting what aliases would expand to."""

    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._values = 0

    def document(self) -> Node:
        root = Node(None, self._path, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, depth=0)
                if root.value is not None and node.value is not None:
                    raise node.error("a second YAML document", "Remove the `---` line above it.")
                root = root if node.value is None else node
        return root

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        here = Node(None, self._path, event.start_mark.line + 1 if event.start_mark else 1)
        if depth > MAX_DEPTH:
            raise here.error(f"nested over {MAX_DEPTH} levels deep", "Check the brackets.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(
                    f"*{event.anchor} refers to no finished &{event.anchor} above it",
                    "Put quotes around a value that starts with *.",
                )
            node, size = self._anchors[event.anchor]
            self._count(size, here)
            return node
        before = self._values
        self._count(1, here)
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            node = replace(here, value=None if is_null else event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = replace(here, value=list(self._children(depth)))
        else:
            node = replace(here, value=self._mapping(depth))
        if event.anchor:
            self._anchors[event.anchor] = (node, self._values - before)
        return node

    def _count(self, values: int, where: Node) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise where.error(
                f"the file holds over {MAX_VALUES:,} values once its aliases are expanded",
                "Remove aliases that repeat other aliases.",
            )

    def _children(self, depth: int) -> Iterator[Node]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        children = self._children(depth)
        for key, value in zip(children, children, strict=True):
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
        return inherited | own
