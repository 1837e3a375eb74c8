"""Checks that the variant files and recipes agree with each other and with our standards."""

from collections.abc import Iterator
from dataclasses import dataclass

from mpiforge.config import Config
from mpiforge.machine.selection import select_targets
from mpiforge.planning.packages import EVERY, Package, lock_key
from mpiforge.planning.resolve import resolve
from mpiforge.settings import Settings


@dataclass(frozen=True)
class Finding:
    where: str
    problem: str
    remedy: str


def lint(settings: Settings, config: Config) -> list[Finding]:
    """Render every target, or those asked for. What cannot be read at all raises instead."""
    targets = select_targets(settings, config, ["*"])
    if not (settings.targets or settings.torch_from):
        targets += [t for t in config.targets if t.on_request and not t.excluded]
    findings = [*_check_choices(config)]
    for package in resolve(settings, config, targets, [EVERY]).packages:
        findings += _check_recipe(package)
    return list(dict.fromkeys(findings))


def _check_choices(config: Config) -> Iterator[Finding]:
    usable = {target.id for target in config.targets if not target.excluded}
    for choice in config.machines.choices:
        if choice.target and choice.target.lower() not in usable:
            yield Finding(
                "choose",
                f"{choice.target} is chosen for some machines, and cannot be built",
                "Add it to `matrix`, or choose another.",
            )


def _check_recipe(package: Package) -> Iterator[Finding]:
    recipe = package.recipe
    where = str(recipe.folder / "recipe.yaml")
    if not recipe.has_tests:
        yield Finding(where, "it has no tests", "Add a `tests` section.")
    if not recipe.has_licence:
        yield Finding(where, "it ships no licence file", "Add `license_file` under `about`.")
    for source in recipe.sources:
        if "url" in source and "sha256" not in source:
            yield Finding(where, "a source has no sha256", "Add one, or list it in sources.yaml.")
        if "git" in source and "rev" not in source:
            yield Finding(where, "a git source can change unnoticed", "Give its commit as `rev`.")
    for name in package.draft.inputs.links:
        if (key := lock_key(name)) not in recipe.variant:
            yield Finding(
                where,
                f"it does not take the solved build of {name}",
                f"End its host requirement with ${{{{ {key} }}}}.",
            )
