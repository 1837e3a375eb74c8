"""Checks that the nodes fit together."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytorch_mpi.findings import Finding, sanitize
from pytorch_mpi.hosts import Host
from pytorch_mpi.launch import machine, own_files, survey
from pytorch_mpi.launch.survey import Node

_MOST_FILES_NAMED = 5


def compare_builds(launcher: Node, nodes: Sequence[Node]) -> Iterator[Finding]:
    ours = launcher.machine.builds
    for node in nodes:
        theirs = node.machine.builds
        differences = [
            f"{name} is {theirs.get(name, 'missing')}, not {ours.get(name, 'missing')}"
            for name in sorted(ours.keys() | theirs.keys())
            if ours.get(name) != theirs.get(name)
        ]
        if differences:
            yield Finding(
                node.name,
                "builds",
                f"it has a different build from {launcher.name}: {'; '.join(differences)}",
                f"Install the same packages, from the same channel, in {sys.prefix} on every host.",
            )


def compare_hostnames(nodes: Sequence[Node]) -> Iterator[Finding]:
    """Boards flashed from one image share a name, and Open MPI takes them for one machine."""
    owners: dict[str, Node] = {}
    for node in nodes:
        if (first := owners.setdefault(node.machine.hostname, node)) is not node:
            yield Finding(
                node.name,
                "hostname",
                f"it calls itself {node.machine.hostname}, and so does {first.name}",
                "Give it a name of its own: `sudo hostnamectl set-hostname NAME`.",
            )


def copy_command(path: Path, host: Host) -> str:
    """Return an rsync command that puts `path` at the same place on `host`."""
    port = ["-e", f"ssh -p {host.port}"] if host.port else []
    options = ["-aR", "--no-implied-dirs", "--exclude=.ssh", *port]
    return shlex.join(["rsync", *options, os.path.normpath(path), f"{host.login}:/"])


def compare_files(
    launcher: Node, nodes: Sequence[Node], folder: str, script: str | None
) -> Iterator[Finding]:
    for node in nodes:
        # A folder that is there already may be a home, whose other files must stay as they are.
        lacking = Path(folder, script) if script and node.machine.has_folder else Path(folder)
        copy = f"Add --sync, or copy it there, as with `{copy_command(lacking, node.host)}`."
        if not node.machine.has_folder:
            yield Finding(node.name, "files", f"it has no folder {folder}", copy)
        elif script and not node.machine.script_digest:
            yield Finding(node.name, "files", f"it has no {script}", copy)
        elif node.machine.script_digest != launcher.machine.script_digest:
            cause = f"its {script} differs from {launcher.name}'s"
            yield Finding(node.name, "files", cause, copy, "warning")


def find_stale(
    launcher: Node, nodes: Sequence[Node], files: Sequence[Path]
) -> dict[Node, list[Path]]:
    """A host may lack a settings file, since often only rank 0 reads or writes one."""
    names = list(map(str, files))
    ours = machine.digest_files(names)
    asked = (node for node in nodes if node is not launcher and node.has_release_of(launcher))
    answers = survey.ask({node: {"digest": names} for node in asked if files})
    return {
        node: [
            file
            for file, own, theirs in zip(files, ours, answer["digests"], strict=True)
            if own != theirs and (theirs or not own_files.is_settings(file))
        ]
        for node, answer in answers.items()
    }


def report_stale(launcher: Node, node: Node, files: Sequence[Path]) -> Finding:
    shown = [sanitize(os.path.relpath(file)) for file in files[:_MOST_FILES_NAMED]]
    more = f" and {len(files) - len(shown)} more files" * (len(files) > len(shown))
    return Finding(
        node.name,
        "files",
        f"it does not have {launcher.name}'s version of {', '.join(shown)}{more}",
        f"Add --sync, or copy each there, as with `{copy_command(files[0], node.host)}`.",
        "warning",
    )
