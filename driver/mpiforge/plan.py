"""Decides what to build, in which order, and why. Reads and changes nothing."""

import graphlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpiforge import conda
from mpiforge.channel import Contents
from mpiforge.errors import InputError, suggest
from mpiforge.recipes import RenderedRecipe
from mpiforge.records import Inputs, Record
from mpiforge.sources import Source
from mpiforge.targets import Target, variant_key

# The build of a linked package that has not been solved yet.
UNSOLVED = ""
EVERY = "*"


@dataclass(frozen=True)
class Package:
    """A recipe, as one target builds it."""

    target: Target
    recipe: RenderedRecipe
    # The sources that it takes from sources.yaml.
    sources: tuple[Source, ...]
    # Builds just solved for its links. They take precedence over those kept in records.
    solved: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Step:
    package: Package
    action: str
    reason: str
    # The record that exists, or the one that the build will complete.
    record: Record
    # Our packages that it needs, directly or not.
    needs: tuple[Record, ...]

    @property
    def is_solved(self) -> bool:
        return all(link["build"] != UNSOLVED for link in self.record.inputs.links.values())

    def to_json(self) -> dict[str, str]:
        return {
            "target": self.package.target.id,
            "package": self.record.package,
            "version": self.record.version,
            "action": self.action,
            "reason": self.reason,
        }


def in_order(recipes: Sequence[RenderedRecipe], wanted: Sequence[str]) -> list[RenderedRecipe]:
    """Return the wanted recipes after all that they need.

    No name stands for all that are not optional, and EVERY for all.
    """
    by_name: dict[str, RenderedRecipe] = {}
    for recipe in recipes:
        if (other := by_name.setdefault(recipe.name, recipe)) is not recipe:
            raise InputError(
                f"{other.folder} and {recipe.folder} both make {recipe.name}", "Remove one of them."
            )
    graph = {name: sorted(r.requirements & by_name.keys()) for name, r in by_name.items()}
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise InputError(
            f"dependency cycle: {' -> '.join(reversed(error.args[1]))}",
            "Each needs the next. Remove one of these requirements from its recipe.",
        ) from None
    usual = {name for name in order if not by_name[name].optional}
    needed = set(order) if EVERY in wanted else {name.lower() for name in wanted} or usual
    needed |= {name for name in order if by_name[name].selector}
    for name in sorted(needed - by_name.keys()):
        raise InputError(f"no recipe makes {name!r} for this target", suggest(name, by_name))
    for name in reversed(order):
        if name in needed:
            needed.update(graph[name])
    return [by_name[name] for name in order if name in needed]


def plan(packages: Sequence[Package], contents: Contents, labels: Mapping[str, str]) -> list[Step]:
    """Return a step for each package, which must come after all that it needs."""
    known: dict[str, list[Record]] = {}
    for record in contents.records:
        known.setdefault(record.package, []).append(record)
    numbers = dict(contents.last_numbers)
    steps: dict[tuple[str, str], Step] = {}
    for package in packages:
        name, target = package.recipe.name, package.target.id
        earlier = (steps.get((target, other)) for other in sorted(package.recipe.requirements))
        direct = [step for step in earlier if step]
        needs = {r.package: r for step in direct for r in (*step.needs, step.record)}
        history = known.setdefault(name, [])
        draft = _draft(package, direct, history, numbers.get(name, -1) + 1, labels)
        if found := _reusable(draft, history):
            action, record = "reuse", found
            reason = "already in the channel" if found.sha256 else f"shared with {found.target}"
        else:
            action, record = "build", draft
            obstacles = (f"; {source.obstacle}" for source in package.sources if source.obstacle)
            reason = _why(draft, history) + "".join(obstacles)
            history.append(draft)
            numbers[name] = draft.build_number
        steps[target, name] = Step(package, action, reason, record, tuple(needs.values()))
    return list(steps.values())


def _draft(
    package: Package,
    direct: Sequence[Step],
    history: Sequence[Record],
    number: int,
    labels: Mapping[str, str],
) -> Record:
    recipe = package.recipe
    # A source counts by its content and a toolkit by its version, wherever either lies.
    places = {"cuda_home", *(key for source in package.sources for key in source.variant(""))}
    variant = {key: value for key, value in recipe.variant.items() if key not in places}
    inherited = {key: value for step in direct for key, value in step.record.configuration.items()}
    configuration = inherited | variant
    inputs = Inputs(
        platform=recipe.subdir,
        recipe=recipe.digest,
        sources=[f"{s.version} {s.sha256}" for s in package.sources]
        + list(recipe.path_digests.values()),
        variant=variant,
        links=dict(_links(package, _predecessors(package.target.id, configuration, history))),
        dependencies={step.record.package: step.record.fingerprint for step in direct},
    )
    prefix = "".join(
        re.sub(r"[^A-Za-z0-9]", "", label + variant[key]) + "_"
        for key, label in labels.items()
        if key in variant
    )
    return Record(
        package=recipe.name,
        # Users type a selector's build string, so its version rises instead.
        version=f"{recipe.version}.{number}" if recipe.selector else recipe.version,
        build=recipe.selector or f"{prefix}h{inputs.fingerprint[:10]}_{number}",
        selector=bool(recipe.selector),
        optional=recipe.optional,
        build_number=number,
        subdir=recipe.subdir,
        target=package.target.id,
        fingerprint=inputs.fingerprint,
        inputs=inputs,
        built_against={step.record.package: step.record.stem for step in direct},
        configuration=configuration,
        sources=list(_describe_sources(package)),
    )


def _predecessors(
    target: str, configuration: Mapping[str, str], history: Sequence[Record]
) -> list[Record]:
    """Return the builds that a new one would take the place of, newest first."""
    return [r for r in reversed(history) if r.target == target or r.configuration == configuration]


def link_specs(package: Package) -> dict[str, str]:
    specs = {conda.spec_name(spec): spec for spec in package.recipe.host_specs}
    return {name: specs[name] for name in package.target.links if name in specs}


def link_key(name: str) -> str:
    """Return the variant key through which a recipe takes a linked package's build."""
    return f"{variant_key(name)}_build"


def _links(
    package: Package, predecessors: Sequence[Record]
) -> Iterator[tuple[str, dict[str, str]]]:
    for name, spec in link_specs(package).items():
        kept = (
            record.inputs.links[name]["build"]
            for record in predecessors
            if record.subdir == package.recipe.subdir
            and record.inputs.links.get(name, {}).get("spec") == spec
        )
        build = package.solved[name] if package.solved else next(kept, UNSOLVED)
        yield name, {"spec": spec, "build": build}


def _describe_sources(package: Package) -> Iterator[dict[str, Any]]:
    for source in package.sources:
        yield {
            "name": source.name,
            "version": source.version,
            "origin": source.origin,
            "location": source.public_location,
            "sha256": source.sha256,
            "fallback": source.fallback,
        }
    for path, digest in package.recipe.path_digests.items():
        yield {"name": package.recipe.name, "origin": "path", "location": path, "sha256": digest}


def _reusable(draft: Record, history: Sequence[Record]) -> Record | None:
    same = (
        record
        for record in reversed(history)
        if record.fingerprint == draft.fingerprint and record.built_against == draft.built_against
    )
    if not (found := next(same, None)):
        return None
    # conda takes the highest build number, so an undone edit needs a new one.
    outranked = any(
        other.build_number > found.build_number
        and other.subdir == found.subdir
        and (other.version == found.version or found.selector)
        for other in _predecessors(draft.target, draft.configuration, history)
    )
    return None if outranked else found


def _why(draft: Record, history: Sequence[Record]) -> str:
    before = _predecessors(draft.target, draft.configuration, history)
    if not (last := next((record for record in before if record.sha256), None)):
        return "not in the channel"
    new, old = draft.inputs, last.inputs
    reasons = [
        *(["its recipe changed"] if new.recipe != old.recipe else []),
        *(["its source changed"] if new.sources != old.sources else []),
        *(f"{key} changed" for key in _differences(new.variant, old.variant)),
        *(f"{name} has another build" for name in _differences(new.links, old.links)),
        *(f"{name} changed" for name in _differences(draft.built_against, last.built_against)),
    ]
    return ", ".join(reasons) or "a later build would hide it"


def _differences(new: Mapping[str, object], old: Mapping[str, object]) -> list[str]:
    return sorted(key for key in new.keys() | old.keys() if new.get(key) != old.get(key))
