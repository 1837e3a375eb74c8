"""Copies a step's recipe and sources into scratch space, stamped with its build string.

Recipes thereby need no knowledge of mpiforge, and an edit during a long build cannot end up in
a package whose fingerprint does not cover it.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mpiforge.base import files
from mpiforge.errors import MpiforgeError
from mpiforge.planning.plan import Step
from mpiforge.planning.resolve import SOURCE_MARK
from mpiforge.recipes.rendering import make_plain_text, variant_text


def stage(step: Step, destination: Path, cached: Mapping[str, Path]) -> None:
    """Write `recipe/` and `variant.yaml` under the destination. `cached` has each source's file."""
    recipe = step.package.recipe
    _snapshot(recipe.folder, recipe.digest, destination / "recipe")
    make_plain_text(destination / "recipe")
    sources = [
        _local_source(step, entry, destination / "sources" / str(index), cached)
        for index, entry in enumerate(recipe.sources)
    ]
    path = destination / "recipe/recipe.yaml"
    # Editing nodes, not values, keeps each scalar's spelling.
    root = yaml.compose(path.read_text(encoding="utf-8"))
    assert isinstance(root, yaml.MappingNode)
    build = next((v for k, v in root.value if k.value == "build"), None)
    if not isinstance(build, yaml.MappingNode):
        build = _set(root, "build", {})
    _set(build, "number", step.record.build_number)
    _set(build, "string", step.record.build)
    _set(next(v for k, v in root.value if k.value == "package"), "version", step.record.version)
    if sources:
        _set(root, "source", sources)
    path.write_text(yaml.serialize(root, width=1 << 30, allow_unicode=True), encoding="utf-8")

    variant = variant_text({**recipe.variant, **step.package.locked_builds})
    (destination / "variant.yaml").write_text(variant or "{}", encoding="utf-8")


def _set(mapping: yaml.MappingNode, key: str, value: object) -> Any:
    node = yaml.compose(json.dumps(value, ensure_ascii=False))
    mapping.value = [pair for pair in mapping.value if pair[0].value != key]
    mapping.value.append((yaml.compose(key), node))
    return node


def _snapshot(original: Path, digest: str, copy: Path) -> None:
    files.copy_tree(original, copy)
    if files.tree_digest(copy) != digest:
        raise MpiforgeError(f"{original} changed while it was being read", "Build again.")


def _local_source(
    step: Step, entry: Mapping[str, Any], scratch: Path, cached: Mapping[str, Path]
) -> Mapping[str, Any]:
    recipe = step.package.recipe
    if "path" in entry:
        original = (recipe.folder / entry["path"]).resolve()
        _snapshot(original, recipe.path_digests[entry["path"]], scratch / original.name)
        return {**entry, "path": str(scratch / original.name)}
    for source in step.package.sources:
        if entry.get("url") == SOURCE_MARK + source.name:
            original = cached[source.name]
            _snapshot(original, source.sha256, scratch / original.name)
            rest = {key: value for key, value in entry.items() if key not in ("url", "sha256")}
            return {**rest, "path": str(scratch / original.name), "use_gitignore": False}
    return entry
