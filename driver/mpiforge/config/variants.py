"""Loads the built-in variant files with a user's own laid over them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from mpiforge.config import document
from mpiforge.config.document import Node
from mpiforge.config.exports import Exports, read_exports
from mpiforge.config.libraries import Libraries, read_libraries
from mpiforge.config.machines import Machines, read_machines
from mpiforge.config.sources import Releases, read_sources
from mpiforge.config.targets import (
    Exclusion,
    Target,
    read_exclusions,
    read_targets,
    read_variant,
    variant_key,
)
from mpiforge.errors import InputError
from mpiforge.settings import DATA

_BUILTIN = DATA / "variants"
# A later file adds to these lists, merges into these mappings, and replaces `channels`.
_LISTS = ("matrix", "rules", "exclude")
# In these lists the first match decides, so a later file's entries go in front.
_CHOICES = ("choose", "images", "runners")
_MAPPINGS = ("variant", "labels", "systems", "providers", "sources", "hardware", "libraries")
_SECTIONS = (*_LISTS, *_CHOICES, *_MAPPINGS, "wheel", "channels")


@dataclass(frozen=True)
class Config:
    targets: tuple[Target, ...]
    sources: Mapping[str, Releases]
    machines: Machines
    libraries: Libraries
    channels: tuple[str, ...]
    # Variant keys that show in build strings, each with its prefix.
    labels: Mapping[str, str]
    builtin_keys: frozenset[str]
    # Variant keys that no built-in file has, so only a user's recipe can give them a meaning.
    new_keys: Mapping[str, Node]
    exclusions: tuple[Exclusion, ...]
    exports: Exports


def _yaml_files(folder: Path) -> dict[str, Path]:
    return {
        path.stem.lower(): path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")
    }


def _variant_files(own: Sequence[Path]) -> list[Path]:
    """List the files in order. In a folder, one with a built-in file's name replaces that file."""
    base = _yaml_files(_BUILTIN)
    overlays = []
    for path in own:
        if not path.is_dir():
            overlays.append(path)
            continue
        found = _yaml_files(path)
        if not found:
            raise InputError(f"{path} holds no .yaml file", "Pass a variant file or its folder.")
        base |= {name: file for name, file in found.items() if name in base}
        overlays += [file for name, file in found.items() if name not in base]
    return [*base.values(), *overlays]


def _variant_keys(node: Node) -> Iterator[tuple[str, Node]]:
    """Yield the keys of every `variant` mapping in a file."""
    if isinstance(node.value, list):
        for item in node.value:
            yield from _variant_keys(item)
    elif isinstance(node.value, dict):
        for name, child in node.names().items():
            if name == "variant":
                yield from ((variant_key(key), value) for key, value in child.entries().items())
            else:
                yield from _variant_keys(child)


def load_config(own: Sequence[Path] = ()) -> Config:
    load = cache(document.load)
    paths = _variant_files(own)
    known = dict(
        pair for path in _yaml_files(_BUILTIN).values() for pair in _variant_keys(load(path))
    )
    switches = {"gpu", *(key for key, node in known.items() if node.value in ("true", "false"))}
    data = {name: Node(None, paths[0], 1) for name in _SECTIONS}
    for path in paths:
        for name, node in load(path).fields(optional=_SECTIONS).items():
            if node.value is None:
                continue
            if name in _CHOICES:
                data[name] = replace(node, value=node.items() + data[name].items())
            elif name in _LISTS:
                data[name] = replace(node, value=data[name].items() + node.items())
            else:
                data[name] = node.laid_over(data[name])
    for name in ("systems", "providers", "matrix", "channels"):
        if not data[name].value:
            raise InputError(
                f"no variant file has `{name}`",
                "A file with a built-in file's name replaces it. Rename yours to add to it.",
            )
    return Config(
        targets=read_targets(data, switches),
        sources=read_sources(data["sources"]),
        machines=read_machines(data["hardware"], data["choose"]),
        libraries=read_libraries(data["libraries"]),
        channels=tuple(map(_read_channel, data["channels"].items())),
        labels=read_variant(data["labels"]),
        builtin_keys=frozenset(known),
        new_keys={k: n for path in paths for k, n in _variant_keys(load(path)) if k not in known},
        exclusions=read_exclusions(data["exclude"].items()),
        exports=read_exports(data["wheel"], data["images"], data["runners"]),
    )


def _read_channel(node: Node) -> str:
    if "@" in node.text() or "/t/" in node.text():
        raise node.error(
            "the channel holds a password or token, which would reach logs and packages",
            "Remove it, and sign in with `rattler-build auth login`.",
        )
    return node.text(r"\w\S*", "a channel's name or address")
