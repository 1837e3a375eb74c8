"""Decides whether a folder can be shared, and on which hosts it has to be mounted."""

import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.agent.files import manifest, mount_points
from pytorch_mpi.cluster.node import Node, ask
from pytorch_mpi.errors import InputError
from pytorch_mpi.findings import Finding, sanitize, some
from pytorch_mpi.share import sftp, versions

_MOST_FILES_NAMED = 3


class Mount(NamedTuple):
    node: Node
    folder: str


def choose(given: Iterable[Path]) -> list[str]:
    """Return the outermost of these folders, as absolute paths."""
    folders = sorted({os.path.normpath(each.absolute()) for each in given})
    needed = {"your home folder": os.environ.get("HOME", "/"), "the environment": sys.prefix}
    for folder in folders:
        real = Path(os.path.realpath(folder))
        for what, path in needed.items():
            if Path(path).resolve().is_relative_to(real):
                raise InputError(
                    f"{sanitize(folder)} cannot be shared, since it holds {what}",
                    "Share the folder that the job writes to, as with `--share runs`.",
                )
        if real.exists() and not real.is_dir():
            raise InputError(f"{sanitize(folder)} is no folder", "Share the folder that holds it.")
    return [each for each in folders if not is_shared(str(Path(each).parent), folders)]


def is_shared(path: str, folders: Iterable[str]) -> bool:
    return any(map(Path(path).is_relative_to, folders))


def without_sharing(folder: str) -> str:
    name = _quoted(folder)
    return (
        f"Or leave out --share, and after each job run `pytorch-mpi collect {name}` and "
        f"`pytorch-mpi sync {name}`."
    )


def examine(
    nodes: Sequence[Node], folders: Sequence[str], on_working: Callable[[Node], None]
) -> tuple[list[Finding], list[Mount]]:
    findings: list[Finding] = []
    mounts: list[Mount] = []
    for folder in folders:
        Path(os.path.realpath(folder)).mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            mark = None
            # A host that sees this file has the folder already, as over NFS.
            with suppress(OSError):
                file = tempfile.NamedTemporaryFile(prefix=manifest.MARK_PREFIX, dir=folder)  # noqa: SIM115
                mark = Path(stack.enter_context(file).name).name
            places = ask(dict.fromkeys(nodes, mount_points.examine(folder, mark)), on_working)
        for node, place in places.items():
            if place.fault:
                cause, remedy = place.fault
                remedy = f"{remedy} {without_sharing(folder)}"
                findings.append(Finding(node.name, "share", cause, remedy))
            elif not place.is_the_launchers:
                findings += _find_hidden(node, folder, list(place.own_files), on_working)
                mounts.append(Mount(node, folder))
    if mounts:
        sftp.find_server()
    return findings, mounts


def _find_hidden(
    node: Node, folder: str, own_files: list[str], on_working: Callable[[Node], None]
) -> Iterator[Finding]:
    here = {path: versions.existing(path, node.name) for path in own_files}
    # Reading is slow, and one file that is missing here settles it.
    hidden = [path for path, names in here.items() if not names]
    if own_files and not hidden:
        digests = ask({node: mount_points.digest_entries(own_files)}, on_working)[node]
        hidden = [
            path
            for path, digest in digests.items()
            if digest is None or digest not in map(manifest.digest_entry, here[path])
        ]
    if hidden:
        names = some([sanitize(os.path.relpath(path)) for path in hidden], _MOST_FILES_NAMED)
        yield Finding(
            node.name,
            "share",
            f"the shared folder would hide files that only it has: {names}",
            f"Run `pytorch-mpi collect {_quoted(folder)}` first, or move them away there.",
        )


def _quoted(folder: str) -> str:
    return shlex.quote(sanitize(os.path.relpath(folder)))
