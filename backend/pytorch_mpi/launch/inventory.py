"""The agent's answers about its host's packages, and about its copy of the program."""

import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pytorch_mpi.launch import digests, own_files, packages
from pytorch_mpi.launch.protocol import Message
from pytorch_mpi.sync import manifest

_PROGRESS_SECONDS = 1
# An editor may rename a file just after it has written it.
_WRITING_SECONDS = 0.1


def answer(request: Message, tell_launcher: Callable[[Message], None]) -> Message | None:
    """Return None for any other request."""
    told_at = time.monotonic()

    def on_read() -> None:
        nonlocal told_at
        if time.monotonic() - told_at >= _PROGRESS_SECONDS:
            told_at = time.monotonic()
            tell_launcher({"working": True})

    match request:
        case {"packages": python_path}:
            return {"packages": packages.find(python_path)}
        case {"files": [command, script, folder, search_path]}:
            found = own_files.find(command, script, Path(folder), map(Path, search_path), on_read)
            return {"files": {str(path): own for path, own in found.items()}}
        case {"digests": names}:
            return {"digests": {name: digests.of(Path(name), on_read) for name in names}}
        case {"written_here": likely}:
            states = zip(likely, manifest.states(list(likely)), strict=True)
            own = [name for name, state in states if _was_written(name, likely[name], state)]
            return {"written_here": own}
    return None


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
