"""Reads a program's files for their digests."""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_BLOCK_BYTES = 1 << 20
_DIGITS = 16


def of(file: Path, on_read: Callable[[], None]) -> str | None:
    """Return None if there is no such file, or if it cannot be read."""
    with suppress(OSError):
        if not file.is_file():
            return None
        digest = hashlib.sha256()
        with file.open("rb") as opened:
            while block := opened.read(_BLOCK_BYTES):
                digest.update(block)
                on_read()
        return digest.hexdigest()[:_DIGITS]
    return None


def read(file: Path) -> tuple[str, str]:
    """Return its digest and its text."""
    data = file.read_bytes()
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read()
    return hashlib.sha256(data).hexdigest()[:_DIGITS], text


def is_compiled(file: Path) -> bool:
    if file.suffix in (".so", ".pyc"):
        return True
    return file.suffix != ".py" and _starts_with(file, b"\x7fELF")


def is_script(file: Path) -> bool:
    return _starts_with(file, b"#!")


def _starts_with(file: Path, start: bytes) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(len(start)) == start
    return False
