"""What machines.yaml says: how to recognise each board, and which target a machine gets."""

from collections.abc import Mapping
from dataclasses import dataclass

from mpiforge.config.document import Node
from mpiforge.config.matching import Match, read_match

FACTS = (
    "machine",
    "family",
    "l4t",
    "jetpack",
    "gpu",
    "gpu_arch",
    "gpu_driver",
    "cuda_toolkit",
    "container",
)


@dataclass(frozen=True)
class Board:
    family: str
    gpu_arch: str | None
    # Globs for the lines that name it: device tree, DMI, or PCI vendor:device.
    names: tuple[str, ...]
    # The major L4T releases that run on it.
    l4t: tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    match: Match
    target: str | None
    reason: str


@dataclass(frozen=True)
class Machines:
    boards: tuple[Board, ...]
    jetpacks: Mapping[str, str]
    choices: tuple[Choice, ...]


def read_machines(hardware: Node, choose: Node) -> Machines:
    fields = hardware.fields(optional=("boards", "jetpacks"))
    boards = (
        node.fields("family", "names", optional=("gpu_arch", "l4t"))
        for node in fields["boards"].entries().values()
    )
    choices = (node.fields("reason", optional=("match", "target")) for node in choose.items())
    return Machines(
        tuple(
            Board(
                b["family"].text(),
                b["gpu_arch"].optional_text(),
                b["names"].texts(),
                b["l4t"].texts(),
            )
            for b in boards
        ),
        {l4t: node.text() for l4t, node in fields["jetpacks"].entries().items()},
        tuple(
            Choice(read_match(c["match"], FACTS), c["target"].optional_text(), c["reason"].text())
            for c in choices
        ),
    )
