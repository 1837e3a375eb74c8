"""Settles all that a plan needs: recipes, sources, PyTorch's build and what is built already."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mpiforge import progress
from mpiforge.base import conda, tools
from mpiforge.config import Config, Source, sources
from mpiforge.config.targets import Target, exclusion_reason
from mpiforge.errors import InputError, UnreachableError, suggest
from mpiforge.machine import toolkit
from mpiforge.machine.detection import virtual_packages_for
from mpiforge.planning import debian, source_cache
from mpiforge.planning.available import Available, read_available
from mpiforge.planning.packages import (
    UNSOLVED,
    Package,
    describe,
    in_order,
    with_earlier_fingerprint,
)
from mpiforge.recipes.rendering import Renderer, find_recipes, may_read, words_in
from mpiforge.remote.address import parse_address
from mpiforge.settings import Settings

# Stands for a source's address while rendering, so that no secret in it reaches a message.
SOURCE_MARK = "file:///mpiforge-source/"


@dataclass(frozen=True)
class Resolution:
    # Each after all that it needs.
    packages: Sequence[Package]
    available: Available
    labels: Mapping[str, str]


def check_names(settings: Settings, config: Config) -> None:
    """Refuse addresses, sources and variant keys that nothing knows, which might be ignored."""
    for address in settings.reuse:
        parse_address(address)
    for name in {*settings.local_sources, *settings.source_versions} - {*config.sources}:
        raise InputError(f"unknown source {name!r}", suggest(name, config.sources))
    for key, node in config.new_keys.items():
        if not any(may_read(words_in(folder), key) for folder in find_recipes(settings.recipes)):
            raise node.error(
                f"unknown key {key!r}, which no recipe uses",
                suggest(key.lower(), config.builtin_keys),
            )


def resolve(
    settings: Settings,
    config: Config,
    targets: Sequence[Target],
    wanted: Sequence[str] = (),
    purpose: Literal["look", "fetch", "build"] = "look",
) -> Resolution:
    """To `fetch` downloads all sources. To `build` downloads and solves what the channel lacks."""
    resolver = _Resolver(settings, config, targets, wanted)
    if settings.refresh:
        resolver.solve(anew=True)
    if purpose != "look":
        resolver.fetch(everything=purpose == "fetch")
    if purpose == "build":
        resolver.solve(anew=False)
    return Resolution(resolver.packages, resolver.available, config.labels)


class _Resolver:
    """A solved build, or Debian's source in place of upstream's, changes the packages."""

    def __init__(
        self, settings: Settings, config: Config, targets: Sequence[Target], wanted: Sequence[str]
    ) -> None:
        self._settings, self._config, self._targets, self._wanted = (
            settings,
            config,
            targets,
            wanted,
        )
        self._unreachable: set[str] = set()
        self._solved: dict[tuple[str, str], dict[str, str]] = {}
        versions = settings.source_versions
        self._local = {
            name: sources.local_source(name, config.sources[name], path, versions.get(name))
            for name, path in settings.local_sources.items()
        }
        self.available = read_available(settings, {target.platform for target in config.targets})
        self._renderer = Renderer(tools.provision("rattler-build", settings.cache))
        self.packages = self._describe()

    def _describe(self) -> list[Package]:
        histories, folders = self.available.histories(), find_recipes(self._settings.recipes)
        packages: list[Package] = []
        for target in self._targets:
            chosen = self._sources(target)
            variant = dict(target.variant)
            for source in chosen:
                variant |= source.variant(SOURCE_MARK + source.name)
            rendered = (self._renderer.render(f, target.platform, variant) for f in folders)
            own: dict[str, Package] = {}
            for recipe in in_order([recipe for recipe in rendered if recipe], self._wanted):
                urls = [entry.get("url") for entry in recipe.sources]
                used = [source for source in chosen if SOURCE_MARK + source.name in urls]
                for source in used:
                    sources.check_suits(source, target)
                history = histories[recipe.name]
                solved = self._solved.get((target.id, recipe.name), {})
                package = describe(target, recipe, used, own, history, solved)
                own[recipe.name] = with_earlier_fingerprint(package, history)
                # So that targets which share a package agree on its locked dependencies.
                history.append(own[recipe.name].draft)
            packages += own.values()
        return packages

    def solve(self, *, anew: bool) -> None:
        """Solve the locked dependencies that have no build yet, or all of them `anew`."""
        ours = {package.recipe.name for package in self.packages}
        unsolved = [
            package
            for package in self.packages
            if any(anew or build == UNSOLVED for build in package.locked_builds.values())
        ]
        for package in unsolved:
            target, recipe, names = package.target, package.recipe, package.draft.inputs.links
            specs = recipe.foreign_specs(recipe.host_specs, ours - names.keys())
            virtual = virtual_packages_for(target)
            with progress.step(f"solve {', '.join(names)} for {target.id}"):
                found = conda.solve(specs, self._config.channels, target.platform, virtual)
            self._solved[target.id, recipe.name] = {r.name.normalized: str(r.build) for r in found}
        if unsolved:
            self.packages = self._describe()

    def fetch(self, *, everything: bool) -> None:
        packages = self.packages if everything else list(self.available.lacking(self.packages))
        for package in () if everything else packages:
            toolkit.check(package.recipe.variant, package.target)
        needed = [(source, package.target) for package in packages for source in package.sources]
        for source, target in needed:
            if source.unavailable_reason:
                raise InputError(
                    f"{target.id} lacks a source",
                    source.unavailable_reason,
                    f"Pass --source {source.name}=FILE with a file of your own.",
                )
        for source, target in needed:
            try:
                source_cache.fetch(source, self._settings.cache)
            except UnreachableError as error:
                other = source.origin == "upstream" and self._fallback(source.name, target)
                if not other:
                    raise
                progress.warn(
                    f"{error.summary} ({error.details[0]}); taking Debian's {other.name} "
                    f"{other.version} instead. --sources upstream forbids this."
                )
                self._unreachable.add(source.name)
                self.packages = self._describe()
                self.fetch(everything=everything)
                return

    def _sources(self, target: Target) -> list[Source]:
        names = [
            n for n, listed in self._config.sources.items() if listed.match.holds(target.facts)
        ]
        for name in self._local.keys() - names:
            raise InputError(
                f"{target.id} with {target.provider}'s PyTorch has no use for --source {name}",
                "Pass --torch-from, or a --target that uses this source.",
            )
        return [self._local.get(name) or self._listed_source(name, target) for name in names]

    def _listed_source(self, name: str, target: Target) -> Source:
        releases, version = self._config.sources[name], self._settings.source_versions.get(name)
        if self._settings.sources == "debian" and releases.debian:
            return sources.debian_source(releases, releases.debian, target, version)
        records = reversed(self.available.records)
        last = next((s for record in records for s in record.sources if s["name"] == name), {})
        fell_back = name in self._unreachable or (
            last.get("fallback") and not self._settings.refresh
        )
        if fell_back and (other := self._fallback(name, target)):
            return other
        return sources.upstream_source(name, releases, target, version)

    def _fallback(self, name: str, target: Target) -> Source | None:
        source = self._config.sources[name].debian
        if self._settings.sources or name in self._settings.source_versions or not source:
            return None
        if exclusion_reason(source.exclusions, target) or not debian.is_available():
            return None
        return replace(source, fallback=True)
