"""Output: JSON on stdout, and everything for people on stderr."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from mpiforge.base import files
from mpiforge.cli.meter import Meter
from mpiforge.errors import MpiforgeError
from mpiforge.progress import Reporter, ShowLine

STDOUT = Path("-")
_HEARTBEAT_SECONDS = 60
_console = Console(stderr=True, soft_wrap=True, force_terminal=sys.stderr.isatty())


def say(text: str, *, label: str = "", style: str = "") -> None:
    # Text, so that brackets in a user's words are not read as markup.
    _console.print(Text.assemble((label, style), text))


def error(problem: MpiforgeError) -> None:
    say(str(problem), label="error: ", style="bold red")


def result(value: object) -> bool:
    """Print it if --json was given, and return whether it was."""
    if _wants_json():
        print(json.dumps(value, indent=2))
    return _wants_json()


def _wants_json() -> bool:
    return bool(click.get_current_context().params["as_json"])


def write(path: Path, text: str) -> None:
    """The path - stands for stdout, unless JSON goes there."""
    if path != STDOUT:
        files.write_text(path, text)
        say(f"wrote {path}")
    elif not _wants_json():
        click.echo(text, nl=False)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        value = " ".join(value)
    return str(value or "-")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def table(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    if rows:
        columns = columns or list(rows[0])
        header, *body = _aligned([columns, *([_cell(row[c]) for c in columns] for row in rows)])
        say("\n" + "\n".join(body), label=header, style="bold")


def facts(values: Mapping[str, object]) -> None:
    say("\n".join(_aligned([(name, _cell(value)) for name, value in values.items()])))


class _RunningStep:
    def __init__(self, title: str) -> None:
        self._title = title
        self._started = self._last_heartbeat = time.monotonic()
        self._latest = ""
        self._spinner = Spinner("dots")
        self._meter = Meter()

    def summary(self) -> str:
        minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
        return f"{self._title} ({minutes}:{seconds:02})"

    def _status(self) -> str:
        return f"{self.summary()} {self._meter}".rstrip()

    def show(self, line: str) -> None:
        self._latest = " ".join(line.split()) or self._latest
        now = time.monotonic()
        self._meter.read(line, now)
        if not _console.is_interactive and now - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            say(self._status(), label="still  ")

    def __rich__(self) -> Spinner:
        text = Text.assemble(self._status(), "  ", (self._latest, "dim"))
        text.truncate(_console.width - 3, overflow="ellipsis")
        self._spinner.update(text=text)
        return self._spinner


class TerminalReporter(Reporter):
    """A live line for the running step in a terminal, and plain lines elsewhere."""

    @contextmanager
    def step(self, title: str) -> Iterator[ShowLine]:
        running = _RunningStep(title)
        try:
            if _console.is_interactive:
                with Live(running, console=_console, transient=True, redirect_stdout=False):
                    yield running.show
            else:
                say(title, label="start  ")
                yield running.show
        except BaseException:
            say(running.summary(), label="failed ", style="red")
            raise
        say(running.summary(), label="done   ", style="green")

    def say(self, message: str, *, is_warning: bool) -> None:
        say(message, label="warning: " if is_warning else "", style="yellow")
