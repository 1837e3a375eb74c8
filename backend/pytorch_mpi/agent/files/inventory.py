"""The agent's answers about its host's copy of the program."""

import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pytorch_mpi.agent.calls import remote, tell
from pytorch_mpi.agent.files import manifest, own_files
from pytorch_mpi.cluster.records import Event, OwnFile

_PROGRESS_SECONDS = 1
# An editor may rename a file just after it has written it.
_WRITING_SECONDS = 0.1


@remote
def find_files(
    command: list[str], script: str | None, folder: str, search_path: Sequence[str]
) -> dict[str, OwnFile]:
    on_read = telling_progress()
    found = own_files.find(command, script, Path(folder), map(Path, search_path), on_read)
    return {str(path): own for path, own in found.items()}


@remote
def digest(names: list[str]) -> dict[str, str | None]:
    on_read = telling_progress()
    return {name: own_files.digest_of(Path(name), on_read) for name in names}


@remote
def find_written_here(likely: dict[str, bool]) -> list[str]:
    states = zip(likely, manifest.states(list(likely)), strict=True)
    return [name for name, state in states if _was_written(name, likely[name], state)]


def telling_progress() -> Callable[[], None]:
    told_at = time.monotonic()

    def on_read() -> None:
        nonlocal told_at
        if time.monotonic() - told_at >= _PROGRESS_SECONDS:
            told_at = time.monotonic()
            tell(Event("working"))

    return on_read


def _was_written(name: str, is_likely: bool, state: manifest.State) -> bool:
    if is_likely:
        return state != "synced"
    return state in ("changed", "unlisted") and not _is_copy(Path(name))


def _is_copy(file: Path) -> bool:
    """Whether it was copied by other means than sync.

    rsync, tar and `cp -p` give a file the time of its original, and not that of its writing. So do
    package managers, but what those put in an `etc` is the host's own.
    """
    with suppress(OSError, subprocess.TimeoutExpired):
        status = file.stat()
        if abs(status.st_ctime - status.st_mtime) > _WRITING_SECONDS:
            return "etc" not in file.parts
        name = f":(literal){file.name}"
        is_tracked = _git_agrees(file.parent, "ls-files", "--error-unmatch", "--", name)
        return is_tracked and _git_agrees(file.parent, "diff", "--quiet", "HEAD", "--", name)
    return False


def _git_agrees(folder: Path, *arguments: str) -> bool:
    command = ["git", "--no-optional-locks", *arguments]
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=4
    )
    return done.returncode == 0
