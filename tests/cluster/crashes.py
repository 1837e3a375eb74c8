"""Keeps the evidence of a crash that cannot be had at will."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

# For the launcher. What sshd starts gets the limit from keeping_cores().
WITH_CORES = ("prlimit", "--core=unlimited:")


@contextmanager
def keeping_cores(cluster):
    limit = "prlimit --pid $(pgrep --oldest --exact sshd) --core={}:"
    with cluster.changing_all(
        lambda host: host.changed(limit.format("unlimited"), limit.format(0))
    ):
        yield


def command_in(core):
    with core.open("rb") as file:
        notes = next(ELFFile(file).iter_segments("PT_NOTE")).iter_notes()
        process = next(note["n_desc"] for note in notes if note["n_type"] == "NT_PRPSINFO")
    return process["pr_psargs"].rstrip(b"\0 ").decode()


def require_no_crash(cluster, done, keep_in=None):
    """Fail with the commands that dumped core, and keep their cores and the job's raw output."""
    cores = [(host, core) for host in cluster.hosts for core in host.path(".").glob("core*")]
    if not cores and done.returncode not in (-11, 139) and "\0" not in done.stdout:
        return
    kept = Path(tempfile.mkdtemp(prefix="crash-", dir=keep_in))
    for name in ("stdout", "stderr"):
        (kept / name).write_text(getattr(done, name), errors="surrogateescape")
    crashed = ", ".join(f"{host.name}: {command_in(core)}" for host, core in cores) or "none"
    for host, core in cores:
        shutil.move(core, kept / f"{host.name}-{core.name}")
    pytest.fail(f"status {done.returncode}, and these dumped core: {crashed}. See {kept}")
