"""Checks that the nodes fit together."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from pytorch_mpi.agent import machine, packages
from pytorch_mpi.cluster.node import Node, ask
from pytorch_mpi.findings import Finding, sanitize, some

_MOST_PACKAGES_NAMED = 4


def compare_builds(launcher: Node, nodes: Sequence[Node]) -> Iterator[Finding]:
    for node in nodes:
        if differences := _differences(launcher.machine.builds, node.machine.builds).values():
            yield Finding(
                node.name,
                "builds",
                f"it has a different build from {launcher.name}: {'; '.join(differences)}",
                f"Install the same packages, from the same channel, in {sys.prefix} on every host.",
            )


def compare_packages(
    launcher: Node, nodes: Sequence[Node], python_path: Sequence[str]
) -> Iterator[Finding]:
    """These are warnings, since boards of different kinds cannot have the same."""
    others = [node for node in nodes if node is not launcher]
    if not others:
        return
    answers = ask(dict.fromkeys([launcher, *others], packages.list_packages(python_path)))
    for node in others:
        if found := describe_differences(answers[launcher], answers[node]):
            yield Finding(
                node.name,
                "packages",
                f"its packages differ from {launcher.name}'s: {sanitize(found)}",
                "Run `pytorch-mpi sync --environment`, or install the same versions there.",
                "warning",
            )


def describe_differences(
    ours: Sequence[Mapping[str, str]], theirs: Sequence[Mapping[str, str]]
) -> str:
    """Each has Python's packages and conda's. What `compare_builds` names is left out."""
    found: dict[str, str] = {}
    for here, there in zip(ours, theirs, strict=True):
        found |= {
            name: text for name, text in _differences(here, there).items() if name not in found
        }
    stack = (*machine.CONDA_PACKAGES, *machine.WHEELS)
    return some([found[name] for name in found if name not in stack], _MOST_PACKAGES_NAMED, "; ")


def _differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> dict[str, str]:
    # Another version changes results in silence, whereas a missing package mostly raises.
    names = [*sorted(ours.keys() & theirs.keys()), *sorted(ours.keys() ^ theirs.keys())]
    return {
        name: f"{name} is {theirs.get(name, 'missing')}, not {ours.get(name, 'missing')}"
        for name in names
        if ours.get(name) != theirs.get(name)
    }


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
