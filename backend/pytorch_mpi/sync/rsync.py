"""Copies files into a folder that holds nothing else, on one host or from one."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence

from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import sanitize
from pytorch_mpi.sync.shell import Shell, cannot_write, remote_shell, terminate

_OPTIONS = (
    "--links",
    "--perms",
    "--chmod=Du+rwx",
    "--times",
    "--omit-dir-times",
    "--omit-link-times",
    # So that the next copy can go on from what has arrived.
    "--inplace",
    # What to send has been decided, and rsync would judge by size and time.
    "--ignore-times",
    "--ignore-missing-args",
    "--from0",
    "--files-from=-",
    "--blocking-io",
    "--timeout=120",
    "--info=progress2",
)
_PROGRESS = re.compile(rb" (\d+)% ")
_DISK_FULL = re.compile(rb"[^\r\n]*(No space left on device|quota exceeded)[^\r\n]*")
_COMPLAINT = re.compile(rb"(?m)^(?!\r| *$).*")
_VANISHED_FILES = 24
_GREETING_ENDS = "@pytorch-mpi"
_SHELL_VARIABLE = "PYTORCH_MPI_REMOTE_SHELL"


def send(
    shell: Shell,
    program: str,
    folder: str,
    paths: Iterable[str],
    target: str,
    progress: Callable[[int], None],
) -> None:
    """Copy paths from `folder` to `target`, which lies two levels below that folder on the host.

    `program` starts rsync there. Of a file that the host has in another version, only the
    differences travel.
    """
    words = ["--hard-links", "--copy-dest=../..", "./", "host:./"]
    names = (path[len(folder) :] for path in paths)
    _run(shell, program, words, folder, target, names, progress, cannot_write)


def fetch(
    shell: Shell,
    program: str,
    folder: str,
    paths: Iterable[str],
    target: str,
    progress: Callable[[int], None],
) -> None:
    """Copy paths from the host's `folder` to `target`, which lies directly in that folder here."""

    def explain(said: str) -> CommandError:
        return CommandError(
            f"its files did not all arrive ({sanitize(said)})",
            "Check its link and the room on this machine, and collect again.",
        )

    words, names = ["--copy-dest=..", "host:./", "./"], (path[len(folder) :] for path in paths)
    _run(shell, program, words, target, folder, names, progress, explain)


def _run(
    shell: Shell,
    program: str,
    words: Sequence[str],
    here: str,
    there: str,
    inner_paths: Iterable[str],
    progress: Callable[[int], None],
    explain: Callable[[str], CommandError],
) -> None:
    # With the host's folder here, no version of rsync splits its name or takes it for a pattern.
    start = f"echo; echo {_GREETING_ENDS}; cd {shlex.quote(there)} && {program}"
    command = ["rsync", *_OPTIONS, f"--rsync-path={start}"]
    # Some of the other end's errors show only in its exit status.
    command += [f"--rsh=bash --norc -o pipefail -c 'eval \"${_SHELL_VARIABLE}\"' bash"]
    command += words
    # rsync cannot bear what a host's shell prints at login, so that is read away.
    line = (
        f'shift; {shlex.join(remote_shell(shell.host))} "$*" | '
        f'{{ while read -r line && [ "$line" != {_GREETING_ENDS} ]; do :; done; exec cat; }}'
    )
    with tempfile.TemporaryFile() as names:
        # rsync takes a name that starts with # or ; for a comment.
        names.write(b"".join(os.fsencode(f".{path}\0") for path in inner_paths))
        names.seek(0)
        # Its input is a pipe from this process, whose end it must not outlive.
        watched = (
            "{ read -r; kill 0; } <&0 >&- 2>&- & "
            f'"$@" <&{names.fileno()}; status=$?; kill $!; exit $status'
        )
        rsync = shell.processes.start(
            ["bash", "--norc", "-c", watched, "bash", *command],
            cwd=here,
            env=os.environ | {_SHELL_VARIABLE: line, "LC_ALL": "C"},
            stdin=subprocess.PIPE,
            pass_fds=[names.fileno()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    said = b""
    with rsync:
        assert rsync.stdout
        while more := os.read(rsync.stdout.fileno(), 1 << 16):
            said = said[-4000:] + more
            if percentages := _PROGRESS.findall(more):
                progress(int(percentages[-1]))
            # After this error, both ends of rsync may wait for each other until their time-out.
            if full := _DISK_FULL.search(said):
                terminate(rsync)
                raise explain(os.fsdecode(full[0]))
        status = rsync.wait()
    if status not in (0, _VANISHED_FILES):
        raise explain(os.fsdecode(b" ".join(_COMPLAINT.findall(said))))
