"""Checks that the nodes fit together."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from pytorch_mpi.findings import Finding, sanitize
from pytorch_mpi.launch import machine, survey
from pytorch_mpi.launch.survey import Node

_MOST_PACKAGES_NAMED = 4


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


def compare_packages(
    launcher: Node, nodes: Sequence[Node], python_path: Sequence[str]
) -> Iterator[Finding]:
    """These are warnings, since boards of different kinds cannot have the same."""
    others = [node for node in nodes if node is not launcher]
    if not others:
        return
    answers = survey.ask({node: {"packages": python_path} for node in (launcher, *others)})
    for node in others:
        found = describe_differences(answers[launcher]["packages"], answers[node]["packages"])
        if found:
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
    differences: dict[str, tuple[str, str]] = {}
    for here, there in zip(ours, theirs, strict=True):
        names = sorted((here.keys() | there.keys()) - {*machine.CONDA_PACKAGES, *machine.WHEELS})
        # Another version changes results in silence, whereas a missing package mostly raises.
        for name in sorted(names, key=lambda name: not (name in here and name in there)):
            if here.get(name) != there.get(name):
                differences.setdefault(
                    name, (there.get(name, "missing"), here.get(name, "missing"))
                )
    shown = [f"{name} is {its}, not {own}" for name, (its, own) in differences.items()]
    more = len(shown) - _MOST_PACKAGES_NAMED
    return "; ".join(shown[:_MOST_PACKAGES_NAMED]) + f"; and {more:,} more" * (more > 0)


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
