"""Finds out what a host is, and prepares it for a sync."""

import base64
import io
import re
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytorch_mpi.agent.files import manifest
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import sanitize
from pytorch_mpi.sync.shell import Shell, words

_ANSWER_SECONDS = 60
_MARK = "@pytorch-mpi"
_LENT = '"$HOME"/.cache/pytorch-mpi/rsync'
_DESCRIBE = f"""
set +e
tell() {{ printf '\\n{_MARK} %s\\n' "$*"; }}
release=$(. /etc/os-release && echo "$ID $VERSION_ID")
jetson=$(sed -n 's/^# \\(R[0-9]*\\) .*/ for Jetson Linux \\1/p' /etc/nv_tegra_release 2>/dev/null)
tell system "$release$jetson on $(uname -m)"
tell name "$(uname -n)"
own=$(command -v rsync) && tell rsync "$(cksum <"$own")"
[ -f {_LENT}/rsync ] && tell lent "$(cksum <{_LENT}/rsync)"
for program in b2sum find flock xargs; do
  command -v $program >/dev/null || tell lacks $program
done
"""
# These belong with the host's own dynamic loader.
_OF_GLIBC = re.compile(r"lib(c|m|dl|pthread|rt|resolv)\.so")


class Description(NamedTuple):
    system: str
    name: str
    # The checksums of its own rsync and of the one that it was lent, if it has them.
    rsync: str | None
    lent_rsync: str | None


def describe(shell: Shell) -> Description:
    said = shell.run(_DESCRIBE, patience=_ANSWER_SECONDS)
    facts = dict(re.findall(rf"(?m)^{_MARK} (\w+) (.*)$", said))
    if "lacks" in facts:
        raise CommandError(
            f"it has no {facts['lacks']}",
            "Install coreutils, findutils and util-linux there.",
        )
    return Description(
        sanitize(facts["system"]), facts["name"], facts.get("rsync"), facts.get("lent")
    )


def mark(shell: Shell, roots: Sequence[str], name: str) -> None:
    """Put an empty file in each root. Whoever sees it shares that folder."""
    marks = words(f"{root}/{name}" for root in roots)
    shell.run(
        f"mkdir -p {words(roots)} || :; touch {marks} || :",
        lasting=f"unmark() {{ rm -f {marks} 2>/dev/null || :; }}; trap unmark EXIT",
    )


def find_marks(shell: Shell, roots: Sequence[str], prefix: str) -> list[list[str]]:
    """Return for each root what follows the prefix in the names of its marks."""
    script = (
        f'for f in {shlex.quote(f"{root}/{prefix}")}*; do [ -e "$f" ] && echo "${{f##*-}}"; done'
        for root in roots
    )
    said = shell.run("set +e; " + "".join(f"{line}; echo /; " for line in script))
    return [part.split() for part in said.split("/")[:-1]]


def lock(shell: Shell, on_waiting: Callable[[], None]) -> None:
    """Wait for other syncs to this host. The lock goes with the shell, however that ends."""
    folder = f'"$HOME"/{manifest.FOLDER}'
    shell.run(f'mkdir -p {folder}; chmod 700 {folder}; : >>{folder}/"$(uname -n)".lock')
    # Another status says that the file system has no locks.
    take = "flock -w 1 -E 200 9 || [ $? != 200 ] || echo taken"
    opening = f'list={folder}/"$(uname -n)".manifest; exec 9>>{folder}/"$(uname -n)".lock'
    while shell.run(take, lasting=opening):
        on_waiting()


def rsync_command(shell: Shell, here: Description, there: Description) -> str:
    """Return the command that runs rsync there. A host that has none is lent this machine's."""
    if there.rsync is not None:
        return "rsync"
    remedy = "Install it there, as with `sudo apt install rsync`."
    if there.system != here.system:
        raise CommandError("it has no rsync", remedy)
    command = f"env LD_LIBRARY_PATH={_LENT} {_LENT}/rsync"
    if there.lent_rsync and there.lent_rsync == here.rsync:
        return command
    program = shutil.which("rsync") or "rsync"
    linked = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    libraries = re.findall(r"(?m)^\s*(\S+) => (/.*) \(0x", linked)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        # The program comes last, so that a host which has all of it has its libraries too.
        for name, path in [*libraries, ("rsync", program)]:
            if not _OF_GLIBC.match(name):
                tar.add(path, name)
    text = base64.b64encode(archive.getvalue()).decode()
    try:
        shell.run(f"mkdir -p {_LENT}; printf %s {text} | base64 -d | tar -xmf - -C {_LENT}")
    except CommandError as error:
        raise CommandError(
            f"it has no rsync, and cannot take ours: {error.cause}", remedy
        ) from None
    return command
