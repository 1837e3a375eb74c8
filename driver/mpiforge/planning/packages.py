"""What each recipe means for a target: its place in the order, its inputs and its fingerprint."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mpiforge.base import conda, files
from mpiforge.channel.records import Inputs, Record
from mpiforge.config import Source
from mpiforge.config.targets import Target, variant_key
from mpiforge.errors import InputError, suggest
from mpiforge.recipes.rendering import RenderedRecipe

# The build of a locked dependency that has not been solved yet.
UNSOLVED = ""
EVERY = "*"


@dataclass(frozen=True)
class Package:
    """A recipe, as one target builds it."""

    target: Target
    recipe: RenderedRecipe
    # The sources that it takes from sources.yaml.
    sources: tuple[Source, ...]
    # Its record, without the build number and the dependencies' builds, which the plan settles.
    draft: Record

    @property
    def locked_builds(self) -> dict[str, str]:
        """The variant keys through which the recipe takes its locked dependencies."""
        return {lock_key(name): link["build"] for name, link in self.draft.inputs.links.items()}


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
    needed |= {name for name in order if by_name[name].always}
    for name in sorted(needed - by_name.keys()):
        raise InputError(f"no recipe makes {name!r} for this target", suggest(name, by_name))
    for name in reversed(order):
        if name in needed:
            needed.update(graph[name])
    return [by_name[name] for name in order if name in needed]


def locked_specs(target: Target, recipe: RenderedRecipe) -> dict[str, str]:
    specs = {conda.spec_name(spec): spec for spec in recipe.host_specs}
    return {name: specs[name] for name in target.locked_dependencies if name in specs}


def lock_key(name: str) -> str:
    return f"{variant_key(name)}_build"


def describe(
    target: Target,
    recipe: RenderedRecipe,
    sources: Sequence[Source],
    earlier: Mapping[str, Package],
    history: Sequence[Record],
    solved: Mapping[str, str],
) -> Package:
    """`earlier` are the target's packages before this one, and `history` is this one's records.

    A locked dependency has the build just `solved`, or else that of the build to be replaced.
    """
    needs = [p.draft for name, p in sorted(earlier.items()) if name in recipe.requirements]
    # A source counts by its content and a toolkit by its version, wherever either lies.
    places = {"cuda_home", *(key for source in sources for key in source.variant(""))}
    variant = {key: value for key, value in recipe.variant.items() if key not in places}
    configuration = {k: v for need in needs for k, v in need.configuration.items()} | variant
    links = {}
    for name, spec in locked_specs(target, recipe).items():
        kept = (
            record.inputs.links[name]["build"]
            for record in predecessors(target.id, configuration, history)
            if record.subdir == recipe.subdir
            and record.inputs.links.get(name, {}).get("spec") == spec
        )
        links[name] = {"spec": spec, "build": solved.get(name) or next(kept, UNSOLVED)}
    inputs = Inputs(
        platform=recipe.subdir,
        recipe=recipe.digest,
        sources=[*(f"{s.version} {s.sha256}" for s in sources), *recipe.path_digests.values()],
        variant=variant,
        links=links,
        dependencies={need.package: need.fingerprint for need in needs},
    )
    draft = Record(
        package=recipe.name,
        version=recipe.version,
        build="",
        build_number=0,
        subdir=recipe.subdir,
        target=target.id,
        fingerprint=inputs.fingerprint,
        inputs=inputs,
        built_against={},
        configuration=configuration,
        sources=list(_describe_sources(recipe, sources)),
        metapackage=recipe.metapackage,
        optional=recipe.optional,
        fingerprint_version=2,
    )
    return Package(target, recipe, tuple(sources), draft)


def with_earlier_fingerprint(package: Package, history: Sequence[Record]) -> Package:
    """Keep a build whose fingerprint has version 1: no executable bits, and the toolkit's path."""
    recipe, draft = package.recipe, package.draft
    earlier = {r.fingerprint: r for r in history if r.fingerprint_version == 1}
    if not earlier or any(record.fingerprint == draft.fingerprint for record in history):
        return package
    digest = partial(files.tree_digest, executable=0)
    own = {s.name: digest(Path(s.location)) for s in package.sources if s.origin == "local"}
    sources = [f"{s.version} {own.get(s.name, s.sha256)}" for s in package.sources]
    sources += [digest((recipe.folder / path).resolve()) for path in recipe.path_digests]
    variant = draft.inputs.variant | {k: v for k, v in recipe.variant.items() if k == "cuda_home"}
    inputs = replace(draft.inputs, recipe=digest(recipe.folder), sources=sources, variant=variant)
    if not (same := earlier.get(inputs.fingerprint)):
        return package
    kept = replace(draft, fingerprint=same.fingerprint, inputs=inputs)
    return replace(package, draft=replace(kept, configuration=same.configuration))


def predecessors(
    target: str, configuration: Mapping[str, str], history: Sequence[Record]
) -> list[Record]:
    """Return the builds that a new one would take the place of, newest first."""
    return [r for r in reversed(history) if r.target == target or r.configuration == configuration]


def _describe_sources(
    recipe: RenderedRecipe, sources: Sequence[Source]
) -> Iterator[dict[str, Any]]:
    for source in sources:
        yield {
            "name": source.name,
            "version": source.version,
            "origin": source.origin,
            "location": source.public_location,
            "sha256": source.sha256,
            "fallback": source.fallback,
        }
    for path, digest in recipe.path_digests.items():
        yield {"name": recipe.name, "origin": "path", "location": path, "sha256": digest}
