"""Finds recipes, and asks rattler-build what each means for a variant."""

import json
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from mpiforge.base import conda, files, process
from mpiforge.config import document
from mpiforge.config.targets import variant_key
from mpiforge.errors import InputError
from mpiforge.recipes.resources import ResourceRequirements, read_resources

# The builder reads these without a recipe naming them.
_IMPLICIT_KEY = re.compile(r"\w+_(compiler|stdlib)(_version)?|cdt_\w+|channel_\w+")


@dataclass(frozen=True)
class RenderedRecipe:
    folder: Path
    digest: str
    name: str
    version: str
    subdir: str
    # Only the keys that the recipe uses.
    variant: Mapping[str, str]
    # The names of all that it needs to be built, run and tested.
    requirements: frozenset[str]
    host_specs: tuple[str, ...]
    sources: tuple[Mapping[str, Any], ...]
    # The content's hash for each source that is a `path`.
    path_digests: Mapping[str, str]
    has_tests: bool
    has_licence: bool
    # The build string, where the recipe's own stands and its version counts the builds instead.
    build_string: str | None = None
    metapackage: bool = False
    # Whether it is built even when other packages are named.
    always: bool = False
    # Whether it is built only when it is named, or needed by one that is.
    optional: bool = False
    resources: ResourceRequirements = field(default_factory=ResourceRequirements)
    build_specs: tuple[str, ...] = ()

    def foreign_specs(self, specs: Sequence[str], ours: Collection[str]) -> list[str]:
        """Return the specs for other channels' packages, as the builder would solve them."""
        found = []
        for spec in specs:
            if (name := conda.spec_name(spec)) not in ours:
                # The builder narrows a bare name by the variant key of that name.
                pin = self.variant.get(variant_key(spec))
                found.append(conda.pinned_spec(name, pin) if pin else spec)
        return found


def find_recipes(root: Path) -> list[Path]:
    folders = sorted(path.parent for path in root.glob("[!.]*/recipe.yaml"))
    if not folders:
        raise InputError(
            f"{root} holds no recipes", "--recipes takes a folder of NAME/recipe.yaml files."
        )
    return folders


def variant_text(variant: Mapping[str, str]) -> str:
    """Write a variant file that both builders read."""
    truth = {"true": True, "false": False}
    return "".join(
        f"{yaml.safe_dump(key).splitlines()[0]}: {json.dumps([truth.get(value.lower(), value)])}\n"
        for key, value in sorted(variant.items())
    )


def make_plain_text(folder: Path) -> None:
    """Drop a BOM and carriage returns, which the builder and bash cannot read, from a copy."""
    for path in (folder / "recipe.yaml", *folder.rglob("*.sh")):
        path.write_text(document.read_text(path), encoding="utf-8")


class Renderer:
    """Renders each recipe once for each combination of the keys that it mentions."""

    def __init__(self, rattler_build: Path) -> None:
        self._rattler_build = rattler_build
        self._digest = cache(files.tree_digest)
        self._words = cache(words_in)
        self._rendered: dict[object, RenderedRecipe | None] = {}

    def render(
        self, folder: Path, platform: str, variant: Mapping[str, str]
    ) -> RenderedRecipe | None:
        """Return None if the recipe skips this variant."""
        mentioned = {k: v for k, v in variant.items() if may_read(self._words(folder), k)}
        key = (folder, platform, frozenset(mentioned.items()))
        if key not in self._rendered:
            outputs = self._run(folder, platform, mentioned)
            if len(outputs) > 1:
                raise InputError(
                    f"{folder / 'recipe.yaml'} makes {len(outputs)} packages for one target",
                    "Give each package a recipe of its own, and each variant key one value.",
                )
            self._rendered[key] = self._read(folder, outputs[0], mentioned) if outputs else None
        return self._rendered[key]

    def _run(self, folder: Path, platform: str, variant: Mapping[str, str]) -> list[Any]:
        with tempfile.TemporaryDirectory(prefix="mpiforge-") as scratch:
            variant_file = Path(scratch, "variant.yaml")
            variant_file.write_text(variant_text(variant), encoding="utf-8")
            copy = Path(scratch, "recipe")
            files.copy_tree(folder, copy)
            make_plain_text(copy)
            answer = process.capture(
                [
                    *(self._rattler_build, "build", "--render-only", "--quiet", "--color=never"),
                    f"--recipe={copy / 'recipe.yaml'}",
                    f"--variant-config={variant_file}",
                    f"--target-platform={platform}",
                    f"--output-dir={scratch}",
                ],
                env={"COLUMNS": "1000"},
            )
        if answer.returncode != 0:
            raise _render_error(folder / "recipe.yaml", answer.stderr, variant)
        return list(json.loads(answer.stdout or "[]"))

    def _read(self, folder: Path, output: Any, variant: Mapping[str, str]) -> RenderedRecipe:
        recipe, configuration = output["recipe"], output["build_configuration"]
        name = recipe["package"]["name"]
        sources = tuple(recipe.get("source", ()))
        paths = [source["path"] for source in sources if "path" in source]
        for path in paths:
            if not (folder / path).exists():
                raise InputError(
                    f"{folder / 'recipe.yaml'}: the source {path} does not exist",
                    "The path counts from the recipe's folder. Correct it, or copy the source too.",
                )
        used = set(map(variant_key, configuration["variant"]))
        build, host = (recipe["requirements"].get(section, ()) for section in ("build", "host"))
        extra = recipe.get("extra", {})
        switches = {key for key, value in extra.items() if str(value).lower() == "true"}
        if extra.get("selector"):
            # The released shorthand for these three.
            switches |= {"always", "keep_build_string", "metapackage"}
        return RenderedRecipe(
            folder=folder,
            digest=self._digest(folder),
            name=name,
            version=str(recipe["package"]["version"]),
            subdir=configuration["target_platform"],
            variant={key: value for key, value in variant.items() if key in used},
            requirements=frozenset(_required_names(recipe)) - {name},
            host_specs=tuple(spec for spec in host if isinstance(spec, str)),
            build_specs=tuple(spec for spec in build if isinstance(spec, str)),
            sources=sources,
            path_digests={path: self._digest((folder / path).resolve()) for path in paths},
            build_string=recipe["build"]["string"] if "keep_build_string" in switches else None,
            metapackage="metapackage" in switches,
            always="always" in switches,
            optional="optional" in switches,
            resources=read_resources(extra, folder / "recipe.yaml"),
            has_tests=bool(recipe.get("tests")),
            has_licence=bool(recipe.get("about", {}).get("license_file")),
        )


def may_read(words: Collection[str], key: str) -> bool:
    """Whether a recipe that holds these words can depend on a variant key."""
    return key in words or bool(_IMPLICIT_KEY.fullmatch(key))


def words_in(folder: Path) -> frozenset[str]:
    # Loading first gives the same limits and messages as for variant files.
    document.load(folder / "recipe.yaml")
    text = "\n".join(
        path.read_text(encoding="utf-8", errors="replace")
        for path in (folder / "recipe.yaml", *folder.rglob("*.sh"), *folder.rglob("*.py"))
    )
    words = (*re.findall(r"\w+", text), *re.findall(r"[\w.-]+", text))
    return frozenset(map(variant_key, words))


def _required_names(recipe: Mapping[str, Any]) -> Iterator[str]:
    for part in (recipe, *recipe.get("tests", ())):
        for section in ("build", "host", "run"):
            requirements: Sequence[Any] = part.get("requirements", {}).get(section, ())
            for spec in requirements:
                if isinstance(spec, str):
                    yield conda.spec_name(spec)
                else:
                    yield from (pin["name"] for pin in spec.values())


def _render_error(path: Path, report: str, variant: Mapping[str, str]) -> InputError:
    """Reduce rattler-build's drawing of an error to its place, cause and advice."""
    line = re.search(r"─\[.*:(\d+):\d+\]", report)
    prose = re.sub(r"(?ms)^ *╭─.*?^ *╰─+$", "", report)
    cause, _, advice = re.sub(r"Error:|[×│╰├─▶]", " ", prose).partition("help:")  # noqa: RUF001
    cause = " ".join(cause.replace("Failed to parse recipe", "").split())
    if line and "undefined" in cause:
        source = document.read_text(path).splitlines()[int(line[1]) - 1]
        keys = (key for key in re.findall(r"\{\{ *(\w+) *[}|]", source) if key not in variant)
        if missing := next(keys, None):
            cause = f"the target has no variant key {missing!r}"
            advice = "Set it under `variant` in the target's matrix row, or correct the recipe."
    return InputError(f"{path}{f':{line[1]}' if line else ''}: {cause}", " ".join(advice.split()))
