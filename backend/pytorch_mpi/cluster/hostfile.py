"""Reads the host files of Open MPI, MPICH, DeepSpeed and PBS."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.cluster.host import Host, check_host_count, checked_name, checked_number, is_ipv6
from pytorch_mpi.errors import InputError, excerpt

_MAX_BYTES = 8 << 20
_EXAMPLE = "Write one host on each line, as in `node1 slots=2`."
_COMMENT = re.compile(r"#[^\n]*|//[^\n]*|/\*.*?(\*/|\Z)", re.DOTALL)
_SLOT_WORDS = ("slots", "count", "cpu")
_KEYWORDS = {
    **dict.fromkeys(_SLOT_WORDS, "slots"),
    **{f"max_{word}": "max_slots" for word in _SLOT_WORDS},
    **{f"{word}_max": "max_slots" for word in _SLOT_WORDS},
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    # The last two are MPICH's, and have no effect: the network and the cores are found at launch.
    **{word: word for word in ("port", "ifhn", "binding")},
}


class _Entry(NamedTuple):
    host: Host
    # Bare lines and MPICH's counts add up when a host is repeated. `slots=` does not.
    adds_up: bool


def read(path: Path, *, line_is_slot: bool = False) -> list[Host]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the host file {path}: {error.strerror}", "Check its path."
        ) from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, so it is no host file", _EXAMPLE)
    text = data.decode(json.detect_encoding(data), errors="replace")
    return parse(text, str(path), line_is_slot=line_is_slot)


def parse(text: str, origin: str, *, line_is_slot: bool = False) -> list[Host]:
    """With `line_is_slot`, as for PBS, a host that is listed once has one slot."""
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")
    text = _COMMENT.sub(_blank_out, text)
    entries: dict[str, _Entry] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            entry = _parse_line(line)
            key = entry.host.name.lower()
            entries[key] = _merge(entries[key], entry) if key in entries else entry
            check_host_count(len(entries))
        except InputError as error:
            raise InputError(f"{origin}:{number}: {error.cause}", error.remedy) from None
    if not entries:
        raise InputError(f"{origin} lists no hosts", _EXAMPLE)
    hosts = [entry.host for entry in entries.values()]
    return [replace(host, slots=_count(host)) for host in hosts] if line_is_slot else hosts


def _blank_out(comment: re.Match[str]) -> str:
    """Keep the line numbers, and leave an unclosed comment in place to be reported."""
    return comment[0] if comment[1] == "" else " " + "\n" * comment[0].count("\n")


def _parse_line(line: str) -> _Entry:
    first, *words = "=".join(part.strip() for part in line.split("=")).split()
    user, at, name = first.rpartition("@")
    name, colon, count = (name, "", "") if is_ipv6(name) else name.partition(":")
    checked_name(name)
    settings = _parse_settings(words)
    if at and settings.setdefault("user", user) != user:
        raise InputError(f"{name} is given two users", "Keep one.")
    if colon and "slots" in settings:
        raise InputError(
            "the number after the colon could be a port or a second slot count",
            f"Write `{name} slots=N`, and add `port=N` if ssh needs one.",
        )

    def number(keyword: str, meaning: str, *limits: int) -> int | None:
        return checked_number(settings[keyword], meaning, *limits) if keyword in settings else None

    slots = checked_number(count, "slot count") if colon else number("slots", "slot count")
    most = number("max_slots", "slot count")
    if slots is not None and most is not None and slots > most:
        raise InputError(f"{name} has {slots} slots but max_slots={most}", "Raise max_slots.")
    host = Host(
        name,
        slots=most if slots is None else slots,
        max_slots=most,
        user=checked_name(settings["user"], "user") if "user" in settings else None,
        port=number("port", "port", 1, 65_535),
    )
    return _Entry(host, adds_up="slots" not in settings and most is None)


def _parse_settings(words: list[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for word in words:
        spelling, equals, value = word.partition("=")
        if not equals and word.isdecimal():
            raise InputError("a bare number after the host is ambiguous", _EXAMPLE)
        if not equals:
            raise InputError(f"unexpected {excerpt(word)} after the host", _EXAMPLE)
        keyword = _KEYWORDS.get(spelling.lower().replace("-", "_"))
        if keyword is None:
            shown = spelling if re.fullmatch(r"[\w-]{1,60}", spelling) else excerpt(spelling)
            raise InputError(
                f"unknown keyword {shown}", "Choose from slots, max_slots, user and port."
            )
        if keyword in settings:
            raise InputError(f"{keyword} is given twice", "Keep one.")
        settings[keyword] = value
    return settings


def _merge(earlier: _Entry, later: _Entry) -> _Entry:
    first, second = earlier.host, later.host
    remedy = f"List it once, as in `{first.name} slots=2`."
    if not (earlier.adds_up and later.adds_up):
        raise InputError(f"slot count given more than once for {first.name}", remedy)
    if (first.user, first.port) != (second.user, second.port):
        raise InputError(f"{first.name} is listed again with another user or port", remedy)
    slots = checked_number(str(_count(first) + _count(second)), "slot count")
    return _Entry(replace(first, slots=slots), adds_up=True)


def _count(host: Host) -> int:
    return 1 if host.slots is None else host.slots
