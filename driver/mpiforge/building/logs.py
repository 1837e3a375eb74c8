"""A package's log, and finding the lines in it that explain a failure."""

import re
import signal
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from mpiforge.base import process
from mpiforge.base.process import Command
from mpiforge.errors import StepError
from mpiforge.progress import ShowLine

_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CAUSE = re.compile(
    r"(?i:\berror):|\w+(Error|Exception)\b:|undefined reference|command not found|\bKilled\b"
    r"|No space left|CMake Error|^FAILED|: \*\*\* "
)
# Probes that are expected to fail, and commands that merely mention an error.
_NOT_A_CAUSE = re.compile(r"^(checking |\+ |\| |conftest\.|configure:\d+:)|\(ignored\)$")
_FRAME = re.compile(r"^(==>|<==|\[ERROR\]|\s*$)")
_SCRIPT_FAILED = "Script failed with status"
_MAX_LINES = 12
_REMEDIES = {
    "No space left": "A disk is full. Free some space, or pass --cache with a folder elsewhere.",
}
# How GCC, Clang, nvcc and the linkers say that they were killed for memory, or were refused it.
_OUT_OF_MEMORY = re.compile(
    r"Killed signal terminated program|unable to execute command: Killed|died due to signal 9"
    r"|terminated with signal 9|memory exhausted|out of memory allocating|error: out of memory"
)
# How shells, make, Ninja and Python say that some other program was killed, for whatever reason.
_KILLED = re.compile(r"\bKilled\b|SIGKILL|(Error|status:?|code[ =]) ?(137|-9)\b")


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._start = path.stat().st_size if path.exists() else 0
        path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, text: str) -> str:
        """Append a line, and return it without terminal codes."""
        text = _ANSI.sub("", text)
        try:
            # People delete build/ while a build runs.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(text + "\n")
        except OSError as error:
            error.filename = self.path
            raise
        return text

    def run(
        self, command: Command, show: ShowLine, *, cwd: Path, env: Mapping[str, str], lock: int
    ) -> bool:
        """Run a program into the log, and return whether it succeeded."""
        self.path.touch()
        status = process.stream(
            command, lambda line: show(self.write(line)), cwd=cwd, env=env, locks=[lock]
        )
        if status < 0:
            self.write(f"Error: the builder was ended by {signal.Signals(-status).name}")
        return status == 0

    def lines(self) -> list[str]:
        """Return what was written through this object."""
        with self.path.open("rb") as file:
            file.seek(self._start)
            return file.read().decode(errors="replace").splitlines()

    def tells_of_no_memory(self, *, kernel_has_killed: bool) -> bool:
        """The kernel counts its kills for the whole machine, so the log must show a victim."""
        text = "\n".join(self.lines())
        return bool(_OUT_OF_MEMORY.search(text) or (kernel_has_killed and _KILLED.search(text)))

    def failure(self, summary: str) -> StepError:
        lines = self.lines()
        # The builder wraps its own messages.
        prose = " ".join(" ".join(lines).replace("│", " ").split())
        remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in prose)
        return StepError(
            summary,
            *(f"| {line[:300]}" for line in excerpt(lines)),
            next(remedies, ""),
            f"Full log: {self.path}",
        )


def excerpt(lines: list[str]) -> list[str]:
    """Return the first errors that a script printed, or else the last thing that was said."""
    ends = [index for index, line in enumerate(lines) if _SCRIPT_FAILED in line]
    if not ends:
        # The builder itself gave up, and its last message says why.
        starts = [index for index, line in enumerate(lines) if line.startswith("Error:")]
        last = lines[starts[-1] :] if starts else lines[-_MAX_LINES:]
        return [line for line in last if line.strip()][: 2 * _MAX_LINES]
    said: deque[str] = deque(maxlen=_MAX_LINES)
    causes: dict[str, None] = {}
    for line in lines[: ends[0]]:
        if line.startswith("==>"):
            said.clear()
            causes.clear()
        if _FRAME.match(line):
            continue
        said.append(line)
        if _CAUSE.search(line) and not _NOT_A_CAUSE.search(line):
            causes[line] = None
    status = lines[ends[0]].removeprefix("[ERROR] ")
    return [*(list(causes)[:_MAX_LINES] or said), status]
