"""Writes the tar archives that are carried to machines without a network."""

import io
import tarfile
import time
from collections.abc import Mapping
from pathlib import Path

from mpiforge import progress
from mpiforge.base import files
from mpiforge.errors import InputError

_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def stem(archive: Path) -> str:
    """Return the archive's name without its suffix, having checked that we can write it."""
    for suffix in _SUFFIXES:
        if archive.name.lower().endswith(suffix) and archive.name[: -len(suffix)].strip("."):
            return archive.name[: -len(suffix)]
    raise InputError(
        f"{archive} does not name a tar archive", f"End its name with {' or '.join(_SUFFIXES)}."
    )


def write(archive: Path, members: Mapping[str, Path | bytes]) -> None:
    """Write it whole or not at all. The packing user's name and umask stay out of it."""
    with (
        progress.step(f"write {archive}") as show,
        files.replacing(archive) as partial,
        # What goes in is compressed already.
        tarfile.open(partial, "w")
        if archive.suffix.lower() == ".tar"
        else tarfile.open(partial, "w:gz", compresslevel=1) as tar,
    ):
        for name, content in members.items():
            show(name)
            member = tarfile.TarInfo(name)
            member.mtime = int(time.time())
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
                member.mode = 0o755 if file.read(4).startswith((b"#!", b"\x7fELF")) else 0o644
                member.size = file.seek(0, io.SEEK_END)
                file.seek(0)
                tar.addfile(member, file)
