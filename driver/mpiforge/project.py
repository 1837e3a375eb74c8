"""Joins settings, variant files, recipes and the channel into targets and plans."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mpiforge import conda, debian, fetch, host, plan, sources, targets, tools
from mpiforge.channel import Channel, Contents
from mpiforge.errors import InputError, UnreachableError, suggest
from mpiforge.plan import Package, Step
from mpiforge.progress import Progress
from mpiforge.recipes import Renderer, find_recipes
from mpiforge.reuse import Reusable
from mpiforge.settings import DATA, Settings
from mpiforge.sources import Source
from mpiforge.targets import Target
from mpiforge.variants import load_variants

# Stands for a source's address while rendering, so that no secret in it reaches a message.
SOURCE_MARK = "file:///mpiforge-source/"


class Project:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self.settings = settings
        self.progress = progress
        self.variants = load_variants(DATA / "variants", settings.variants)
        self.channel = Channel(settings.channel)
        platforms = (target.platform for target in self.variants.targets)
        self.reusable = Reusable(settings.reuse, platforms, progress)
        self._renderer = Renderer(lambda: self.tool("rattler-build"))
        self._unreachable: set[str] = set()
        self._solved: dict[tuple[str, str], dict[str, str]] = {}
        for name in {*settings.local_sources, *settings.source_versions} - {*self.variants.sources}:
            raise InputError(f"unknown source {name!r}", suggest(name, self.variants.sources))
        self._check_new_keys()
        self._local = {
            name: sources.local_source(
                name, self.variants.sources[name], path, settings.source_versions.get(name)
            )
            for name, path in settings.local_sources.items()
        }

    def _check_new_keys(self) -> None:
        for key, node in self.variants.new_keys.items():
            folders = find_recipes(self.settings.recipes)
            if not any(self._renderer.may_read(folder, key) for folder in folders):
                raise node.error(
                    f"unknown key {key!r}, which no recipe uses",
                    suggest(key.lower(), self.variants.builtin_keys),
                )

    def tool(self, name: str) -> Path:
        return tools.provision(name, self.settings.cache, self.progress)

    def select(self, globs: Sequence[str]) -> list[Target]:
        chosen = targets.select(self.variants.targets, globs, self.settings.torch_from)
        if not (home := self.settings.cuda_home):
            return chosen
        own_toolkit = {"toolkit": "system", "cuda_home": str(home.absolute())}
        return [replace(t, variant={**t.variant, **own_toolkit}) for t in chosen]

    def targets(self) -> list[Target]:
        """Return the targets asked for, or else this machine's."""
        if self.settings.targets:
            return self.select(self.settings.targets)
        machine = host.detect(self.variants.machines)
        if not machine.target:
            raise InputError(
                "no target fits this machine",
                machine.reason,
                "Pass --target with one that `mpiforge targets` lists.",
            )
        return self.select([machine.target])

    def one_target(self) -> Target:
        first, *others = self.targets()
        if others:
            raise InputError(
                f"this takes one target, and --target names {len(others) + 1}",
                f"Name one, such as {first.id}.",
            )
        return first

    def plan(
        self, chosen: Sequence[Target], wanted: Sequence[str] = (), *, solve: bool = False
    ) -> list[Step]:
        """Plan against the channel as it is now. `solve` settles the links that are not kept."""
        local = self.channel.contents()
        contents = self.reusable.added_to(local)
        packages = [p for target in chosen for p in self._packages(target, wanted, contents)]
        steps = self.reusable.plan(
            packages, local, self.variants.labels, supersede=self.settings.refresh
        )
        unsettled = [
            step.package
            for step in steps
            if step.record.inputs.links
            and not step.package.solved
            and (self.settings.refresh or (solve and not step.is_solved))
        ]
        if not unsettled:
            return steps
        for package in unsettled:
            self._solve_links(package, {step.record.package for step in steps})
        return self.plan(chosen, wanted)

    def prepare(
        self, chosen: Sequence[Target], wanted: Sequence[str], *, every: bool
    ) -> list[Step]:
        """Fetch the sources of a plan's builds, or of `every` step, and return the plan."""
        while True:
            steps = self.plan(chosen, wanted)
            packages = (step.package for step in steps if every or step.action == "build")
            needed = [(source, p.target) for p in packages for source in p.sources]
            for source, target in needed:
                if source.obstacle:
                    raise InputError(
                        f"{target.id} lacks a source",
                        source.obstacle,
                        f"Pass --source {source.name}=FILE with a file of your own.",
                    )
            if all(self._fetch(source, target) for source, target in needed):
                return steps

    def _fetch(self, source: Source, target: Target) -> bool:
        """Return False if Debian's version takes this one's place, which changes the plan."""
        try:
            fetch.fetch(source, self.settings.cache, self.progress)
        except UnreachableError as error:
            if source.origin != "upstream" or not (other := self._stand_in(source.name, target)):
                raise
            self.progress.warn(
                f"{error.summary} ({error.details[0]}); taking Debian's {other.name} "
                f"{other.version} instead. --sources upstream forbids this."
            )
            self._unreachable.add(source.name)
            return False
        return True

    def _stand_in(self, name: str, target: Target) -> Source | None:
        source = self.variants.sources[name].debian
        if self.settings.sources or name in self.settings.source_versions or not source:
            return None
        if targets.exclusion_reason(source.exclusions, target) or not debian.is_available():
            return None
        return replace(source, fallback=True)

    def _source(self, name: str, target: Target, contents: Contents) -> Source:
        if name in self._local:
            return self._local[name]
        releases, version = self.variants.sources[name], self.settings.source_versions.get(name)
        if self.settings.sources == "debian" and releases.debian:
            if version not in (None, releases.debian.version):
                raise InputError(
                    f"Debian has {name} {releases.debian.version}, not {version}",
                    "Pass --sources upstream, or leave out --source-version.",
                )
            if not (reason := targets.exclusion_reason(releases.debian.exclusions, target)):
                return releases.debian
            obstacle = (
                f"Debian's {name} does not suit it, and --sources forbids upstream's. {reason}"
            )
            return replace(sources.upstream_source(name, releases, target, None), obstacle=obstacle)
        used = (s for r in reversed(contents.records) for s in r.sources if s["name"] == name)
        fell_back = not self.settings.refresh and next(used, {}).get("fallback")
        if (fell_back or name in self._unreachable) and (other := self._stand_in(name, target)):
            return other
        return sources.upstream_source(name, releases, target, version)

    def _packages(self, target: Target, wanted: Sequence[str], contents: Contents) -> list[Package]:
        names = [
            n for n, listed in self.variants.sources.items() if listed.match.holds(target.facts)
        ]
        for name in self._local.keys() - names:
            raise InputError(
                f"{target.id} with {target.provider}'s PyTorch has no use for --source {name}",
                "Pass --torch-from, or a --target that uses this source.",
            )
        chosen = [self._source(name, target, contents) for name in names]
        variant = dict(target.variant)
        for source in chosen:
            variant |= source.variant(SOURCE_MARK + source.name)
        rendered = (
            self._renderer.render(folder, target.platform, variant)
            for folder in find_recipes(self.settings.recipes)
        )
        packages = []
        for recipe in plan.in_order([recipe for recipe in rendered if recipe], wanted):
            urls = [entry.get("url") for entry in recipe.sources]
            used = tuple(source for source in chosen if SOURCE_MARK + source.name in urls)
            for source in used:
                sources.check_suits(source, target)
            solved = self._solved.get((target.id, recipe.name))
            packages.append(Package(target, recipe, used, solved))
        return packages

    def _solve_links(self, package: Package, ours: set[str]) -> None:
        target, recipe = package.target, package.recipe
        names = plan.link_specs(package)
        specs = recipe.foreign_specs(recipe.host_specs, ours - names.keys())
        with self.progress.step(f"solve {', '.join(names)} for {target.id}"):
            found = conda.solve(
                specs, self.variants.channels, target.platform, conda.pretended(target)
            )
        builds = {record.name.normalized: str(record.build) for record in found}
        self._solved[target.id, recipe.name] = {name: builds[name] for name in names}
