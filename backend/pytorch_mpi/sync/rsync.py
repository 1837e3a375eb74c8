"""Sends one tree to one host."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import sanitize
from pytorch_mpi.hosts import Host
from pytorch_mpi.launch import connection
from pytorch_mpi.sync.files import Tree

# What happens to a file that the host has in another version.
_EXISTING = {"overwrite": [], "update": ["--update"], "keep": ["--ignore-existing"]}
_OPTIONS = (
    "--links",
    "--perms",
    "--times",
    "--omit-dir-times",
    "--omit-link-times",
    "--hard-links",
    "--keep-dirlinks",
    "--no-implied-dirs",
    "--blocking-io",
    "--8-bit-output",
    "--timeout=120",
    "--out-format=%i %l %n",
)
# A file or a link that is sent, or a file that gets other permissions.
_ITEM = re.compile(r"(?:<f|hf|cL|\.f...p)\S+ +([\d,.]+) (.*)")
_PROGRESS = re.compile(r" *[\d,.]+ +(\d+)% ")
_VANISHED_FILES = 24
_GREETING_ENDS = "@pytorch-mpi"
_SHELL_VARIABLE = "PYTORCH_MPI_REMOTE_SHELL"


class Sent(NamedTuple):
    files: int
    bytes: int
    # These differ on the host, and were left as they are.
    kept: list[str]


def send(
    tree: Tree, host: Host, program: str, existing: str, progress: Callable[[int], None]
) -> Sent:
    """`program` starts rsync on the host, and `existing` is a key of _EXISTING."""

    def run(files: Sequence[Path] | None, *options: str) -> dict[str, int]:
        items = {}
        for line in _run(tree.root, files, host, program, options):
            if item := _ITEM.fullmatch(line):
                items[_unescape(item[2])] = int(re.sub(r"\D", "", item[1]))
            elif percent := _PROGRESS.match(line):
                progress(int(percent[1]))
        return items

    sending = [*_EXISTING[existing], "--info=progress2", "--no-inc-recursive"]
    if tree.files is None:
        # Python rewrites its bytecode whenever it likes.
        differing = run(None, "--dry-run", "--exclude=__pycache__")
        sent = run(None, *sending) if differing else {}
    else:
        # To the nanosecond, for an edit within the second of the last one. Together with --update,
        # that option would replace a file which is up to two seconds newer.
        differing = run(tree.files, "--dry-run", "--modify-window=-1")
        paths = list(map(Path, differing))
        # rsync would put a link in the place of a file, however new that is.
        links = [each for each in paths if existing == "update" and (tree.root / each).is_symlink()]
        files = sorted(set(paths).difference(links))
        sent = run(files, *sending, "--ignore-times") if files else {}
        sent |= run(links, *_EXISTING["keep"]) if links else {}
    return Sent(len(sent), sum(sent.values()), [name for name in differing if name not in sent])


def _unescape(name: str) -> str:
    return re.sub(r"\\#([0-7]{3})", lambda code: chr(int(code[1], 8)), name)


def _run(
    root: Path, files: Sequence[Path] | None, host: Host, program: str, options: Sequence[str]
) -> Iterator[str]:
    """Yield the lines that rsync prints."""
    folder = shlex.quote(str(root))
    command = ["rsync", *_OPTIONS, *options]
    command += ["--recursive"] if files is None else ["--from0", "--files-from=-"]
    # With the folder here, no version of rsync splits its name or takes it for a pattern.
    there = f"echo; echo {_GREETING_ENDS}; mkdir -p {folder} && cd {folder} && {program}"
    command += [f"--rsync-path={there}"]
    # Some of the other end's errors show only in its exit status.
    command += [f"--rsh=bash --norc -o pipefail -c 'eval \"${_SHELL_VARIABLE}\"' bash"]
    command += ["./", "host:./"]
    # rsync cannot bear what a host's shell prints at login, so that is read away.
    shell = (
        f'shift; {shlex.join(connection.remote_shell(host))} "$*" | '
        f'{{ while read -r line && [ "$line" != {_GREETING_ENDS} ]; do :; done; exec cat; }}'
    )
    with tempfile.TemporaryFile() as names, tempfile.TemporaryFile() as errors:
        # rsync takes a name that starts with # or ; for a comment.
        names.write(b"".join(b"./" + bytes(path) + b"\0" for path in files or ()))
        names.seek(0)
        with subprocess.Popen(
            command,
            cwd=root,
            env=os.environ | {_SHELL_VARIABLE: shell, "LC_NUMERIC": "C"},
            stdin=names,
            stdout=subprocess.PIPE,
            stderr=errors,
            errors="surrogateescape",
        ) as rsync:
            yield from (line.rstrip("\n") for line in rsync.stdout or ())
        if rsync.returncode not in (0, _VANISHED_FILES):
            errors.seek(0)
            raise CommandError(
                f"rsync could not copy {root}: {sanitize(os.fsdecode(errors.read(2000)))}",
                "Check that you may read that folder here and write to it there, and that its "
                "disk there has room.",
            )
