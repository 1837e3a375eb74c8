"""Which packages make up each target of a channel, and the commands that install them."""

import graphlib
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mpiforge.channel.records import Record, listed, lowest_level
from mpiforge.config import Target
from mpiforge.config.matching import version_key

CHANNEL_ORDER = "List this channel first: conda-forge has other builds under the same names."
# What pixi assumes of a machine unless it is told otherwise.
_PIXI_GLIBC = "2.28"


@dataclass(frozen=True)
class InstallInstructions:
    """How to install one target of a published channel."""

    target: str
    records: list[Record]
    conda: str
    pixi: list[str]

    @property
    def level(self) -> str:
        return lowest_level(self.records)


def in_order(records: Iterable[Record]) -> list[Record]:
    """Put each record after those that it was built against."""
    by_name = {record.name: record for record in records}
    names_of: dict[str, list[str]] = {}
    for name, record in by_name.items():
        names_of.setdefault(record.stem, []).append(name)
    graph = {
        name: [n for stem in record.built_against.values() for n in names_of.get(stem, ())]
        for name, record in sorted(by_name.items())
    }
    return [by_name[name] for name in graphlib.TopologicalSorter(graph).static_order()]


def specs(own: Sequence[Record], everything: Sequence[Record]) -> list[str]:
    """Return the shortest specs that select one target's records among a channel's."""
    needed = {stem for record in own for stem in record.built_against.values()}
    # A noarch package serves many targets, so it pins none of their builds.
    pinned = {stem for r in own if r.subdir != "noarch" for stem in r.built_against.values()}
    found = []
    for record in sorted((r for r in own if r.stem not in pinned), key=lambda r: r.metapackage):
        rivals = [r for r in everything if (r.package, r.subdir) == (record.package, record.subdir)]
        if record.keeps_build_string:
            if any(rival.build != record.build for rival in rivals):
                found.append(f"{record.package}=*={record.build}")
            continue
        is_only_kind = all(
            (rival.version, rival.configuration) == (record.version, record.configuration)
            and rival.build_number <= record.build_number
            for rival in rivals
        )
        if not is_only_kind:
            found.append(record.exact_spec)
        elif record.stem not in needed:
            found.append(record.package)
    return found


def conda_line(channels: Sequence[str], wanted: Sequence[str]) -> str:
    return shlex.join(["conda", "install", *(w for c in channels for w in ("-c", c)), *wanted])


def for_targets(
    records: Sequence[Record],
    channels: Sequence[str],
    pixi_setup: Sequence[Sequence[str]] = (),
    others: Sequence[Record] = (),
    known: Sequence[Target] = (),
) -> list[InstallInstructions]:
    """Describe each target by its latest builds among `records`.

    `channels` start with the published one, which may hold `others` too. The `known` targets tell
    what their machines have.
    """
    machines = {target.id: target for target in known}
    found = []
    for target in sorted({record.target for record in listed(records)}):
        own = latest(target, records)
        wanted = specs(own, [*records, *others])
        pixi = (
            *pixi_setup,
            *(_system_requirements(machines[target]) if target in machines else ()),
            ["pixi", "workspace", "channel", "add", "--prepend", "--no-install", channels[0]],
            ["pixi", "add", *wanted],
        )
        conda = conda_line(channels, wanted)
        found.append(InstallInstructions(target, listed(own), conda, [*map(shlex.join, pixi)]))
    return found


def _system_requirements(target: Target) -> list[list[str]]:
    """pixi solves for the machine that its manifest describes, and not for the one it runs on."""
    add = ["pixi", "workspace", "system-requirements", "add"]
    # A GPU driver runs every CUDA release of its major version.
    cuda = [[*add, "cuda", target.cuda.partition(".")[0]]] if target.gpu_archs else []
    glibc = target.variant.get("glibc", _PIXI_GLIBC)
    is_newer = version_key(glibc) > version_key(_PIXI_GLIBC)
    return cuda + ([[*add, "glibc", glibc]] if is_newer else [])


def latest(target: str, records: Sequence[Record]) -> list[Record]:
    """Return the newest builds that make up a target, each after those that it needs."""
    # A record names only the first target that it was built for. A metapackage serves a system.
    system = target.partition("-")[0] + "-"
    newest = {
        record.package: record
        for record in sorted(records, key=lambda record: (record.build_number, record.name))
        if record.target == target or (record.metapackage and record.target.startswith(system))
    }
    by_stem = {record.stem: record for record in records}
    chosen: dict[str, Record] = {}

    def take(record: Record) -> None:
        if chosen.setdefault(record.package, record) is record:
            for stem in record.built_against.values():
                if stem in by_stem:
                    take(by_stem[stem])

    # Dependents first, since they may use a later build that was made for another target.
    graph = {name: sorted(record.built_against) for name, record in sorted(newest.items())}
    order = [newest[n] for n in graphlib.TopologicalSorter(graph).static_order() if n in newest]
    for record in reversed(order):
        if not record.optional:
            take(record)
    # An optional package that was not built again must not hold the others back.
    for record in order:
        needs = record.built_against.items()
        if all(chosen[name].stem == stem for name, stem in needs if name in chosen):
            take(record)
    return in_order(chosen.values())
