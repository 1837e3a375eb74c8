"""Talks to a host that may have nothing but a shell."""

import io
import os
import re
import shlex
import shutil
import subprocess
import tarfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import Finding, sanitize
from pytorch_mpi.hosts import Host
from pytorch_mpi.launch import connection, connection_errors
from pytorch_mpi.sync.files import Tree

_ANSWER_SECONDS = 60
_MARK = "@pytorch-mpi"
_LENT = '"$HOME"/.cache/pytorch-mpi/rsync'
_DESCRIBE = f"""
tell() {{ printf '\\n{_MARK} %s\\n' "$*"; }}
release=$(. /etc/os-release && echo "$ID $VERSION_ID")
jetson=$(sed -n 's/^# \\(R[0-9]*\\) .*/ for Jetson Linux \\1/p' /etc/nv_tegra_release 2>/dev/null)
tell system "$release$jetson on $(uname -m)"
tell clock "$(date +%s)"
own=$(command -v rsync) && tell rsync "$(cksum <"$own")"
[ -f {_LENT}/rsync ] && tell lent "$(cksum <{_LENT}/rsync)"
"""
# These belong with the host's own dynamic loader.
_OF_GLIBC = re.compile(r"lib(c|m|dl|pthread|rt|resolv)\.so")


class Description(NamedTuple):
    system: str
    # Its clock minus ours, at least. The answer took some time to come.
    clock_offset: float
    # The checksums of its own rsync and of the one that it was lent, if it has them.
    rsync: str | None
    lent_rsync: str | None
    # The roots that are the very same folders as here.
    shared: set[Path]
    # Those of the environment, if that is among the trees.
    packages: set[str]


def describe(host: Host | None, trees: Sequence[Tree], mark: str) -> Description | Finding:
    script = [_DESCRIBE]
    for index, tree in enumerate(trees):
        root = shlex.quote(str(tree.root))
        script.append(f"[ -e {root}/{mark} ] && tell shared {index}")
        if tree.is_environment:
            records = f"{root}/conda-meta/*.json {root}/lib/python*/site-packages/*.dist-info"
            script.append(f'for f in {records}; do [ -e "$f" ] && tell package "${{f##*/}}"; done')
    asked_at = time.time()
    named = host or Host("this machine")
    try:
        done = _run(host, "sh", os.fsencode("\n".join([*script, "exit 0"])))
    except subprocess.TimeoutExpired:
        return connection_errors.explain(named, None, [])
    facts: dict[str, list[str]] = {}
    for key, value in re.findall(rf"(?m)^{_MARK} (\w+) (.*)$", os.fsdecode(done.stdout)):
        facts.setdefault(key, []).append(value)
    if done.returncode or "clock" not in facts:
        said = os.fsdecode(done.stderr).splitlines()
        return connection_errors.explain(named, done.returncode, said)
    return Description(
        sanitize(facts["system"][0]),
        int(facts["clock"][0]) - asked_at,
        facts["rsync"][0] if "rsync" in facts else None,
        facts["lent"][0] if "lent" in facts else None,
        {trees[int(index)].root for index in facts.get("shared", ())},
        {Path(name).stem for name in facts.get("package", ())},
    )


def lend_rsync(host: Host, here: Description, there: Description) -> str:
    """Copy this machine's rsync to a host that has none, and return the command that runs it."""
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
    try:
        done = _run(host, f"mkdir -p {_LENT} && tar -xmf - -C {_LENT}", archive.getvalue())
    except subprocess.TimeoutExpired:
        raise CommandError("it has no rsync, and stopped answering", remedy) from None
    if done.returncode:
        said = sanitize(os.fsdecode(done.stderr))
        raise CommandError(f"it has no rsync, and cannot take ours ({said})", remedy)
    return command


def _run(host: Host | None, line: str, data: bytes) -> subprocess.CompletedProcess[bytes]:
    command = [*(connection.remote_shell(host) if host else ["sh", "-c"]), line]
    try:
        return subprocess.run(command, input=data, capture_output=True, timeout=_ANSWER_SECONDS)
    except OSError as error:
        raise connection.cannot_start(command[0], error) from None
