"""The build matrix: which targets exist, and choosing among them."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from mpiforge.base import conda
from mpiforge.config.document import Node
from mpiforge.config.matching import Match, read_match
from mpiforge.errors import InputError, suggest

MAX_TARGETS = 20_000
FACTS = ("id", "system", "platform", "cuda", "python", "torch", "provider")
_VERSION_AXES = ("cuda", "python", "torch")


@dataclass(frozen=True)
class Target:
    system: str
    platform: str
    cuda: str
    python: str
    torch: str
    provider: str
    gpu_archs: tuple[str, ...]
    variant: Mapping[str, str]
    # Packages from other channels whose exact build is solved once and then kept.
    locked_dependencies: tuple[str, ...]
    excluded: str | None = None
    # Whether its provider is taken only when it is named.
    on_request: bool = False

    @property
    def id(self) -> str:
        cuda, python = self.cuda.replace(".", ""), self.python.replace(".", "")
        return f"{self.system}-cu{cuda}-py{python}-torch{self.torch}"

    @property
    def machine(self) -> str:
        """The CPU, as `uname -m` names it."""
        return "x86_64" if self.platform == "linux-64" else self.platform.removeprefix("linux-")

    @property
    def is_native(self) -> bool:
        """Whether its programs run on this machine without an emulator."""
        return self.platform == conda.this_platform()

    @property
    def facts(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in FACTS}


@dataclass(frozen=True)
class Exclusion:
    match: Match
    reason: str


@dataclass(frozen=True)
class _System:
    platform: str
    gpu_archs: tuple[str, ...]
    variant: Mapping[str, str]


def variant_key(name: str) -> str:
    """Spell a name as the builders do, for which -, . and _ are the same."""
    return re.sub(r"[-.]", "_", name)


def read_variant(node: Node, switches: Collection[str] = ()) -> dict[str, str]:
    variant = {}
    for key, given in node.entries().items():
        if len(given.items()) != 1:
            raise given.error(f"{key} needs exactly one value", "Alternatives go in `matrix`.")
        value, key = given.items()[0], variant_key(key)
        variant[key] = str(value.flag()).lower() if key in switches else value.text()
    return variant


def read_exclusions(nodes: Sequence[Node]) -> tuple[Exclusion, ...]:
    rules = (node.fields("match", "reason") for node in nodes)
    return tuple(Exclusion(read_match(r["match"], FACTS), r["reason"].text()) for r in rules)


def exclusion_reason(exclusions: Sequence[Exclusion], target: Target) -> str | None:
    facts = target.facts
    return next((rule.reason for rule in exclusions if rule.match.holds(facts)), None)


def read_targets(data: Mapping[str, Node], switches: Collection[str]) -> tuple[Target, ...]:
    """Expand the matrix into one target per id and provider, excluded ones too.

    `switches` are the variant keys that are either true or false.
    """
    common = read_variant(data["variant"], switches)
    exclusions = read_exclusions(data["exclude"].items())
    rules = [
        (read_match(rule["match"], FACTS), read_variant(rule["variant"], switches))
        for rule in (node.fields("match", "variant") for node in data["rules"].items())
    ]
    targets = {}
    for target, overrides in _expand(data, switches):
        facts = target.facts
        variant = common | dict(target.variant)
        for match, keys in rules:
            if match.holds(facts):
                variant |= keys
        targets[target.id, target.provider] = replace(
            target, variant=variant | overrides, excluded=exclusion_reason(exclusions, target)
        )
    return tuple(targets.values())


def _read_system(name: str, node: Node, switches: Collection[str]) -> _System:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise node.error(f"{name!r} cannot name a system", "Use letters, digits and _ only.")
    fields = node.fields("platform", optional=("gpu_archs", "variant"))
    return _System(
        fields["platform"].text(r"(?i)linux-(64|aarch64)", "linux-64 or linux-aarch64").lower(),
        _versions(fields["gpu_archs"]),
        read_variant(fields["variant"], switches),
    )


def _read_provider(node: Node) -> tuple[tuple[str, ...], bool]:
    links, on_request = node.fields(optional=("links", "on_request")).values()
    return links.texts(), on_request.value is not None and on_request.flag()


def _versions(node: Node) -> tuple[str, ...]:
    return tuple(item.text(r"\d{1,4}\.\d{1,4}", "a version like 3.12") for item in node.items())


def _known(node: Node, kind: str, known: Mapping[str, object]) -> tuple[str, ...]:
    for item in node.items():
        if (name := item.text().lower()) not in known:
            raise item.error(f"unknown {kind} {name!r}", suggest(name, known))
    return tuple(name.lower() for name in node.texts())


def _expand(
    data: Mapping[str, Node], switches: Collection[str]
) -> Iterator[tuple[Target, dict[str, str]]]:
    systems = {
        name: _read_system(name, node, switches) for name, node in data["systems"].names().items()
    }
    providers = {name: _read_provider(node) for name, node in data["providers"].names().items()}
    count = 0
    for node in data["matrix"].items():
        row = node.fields("system", *_VERSION_AXES, optional=("provider", "gpu_archs", "variant"))
        axes = (
            _known(row["system"], "system", systems),
            *(_versions(row[axis]) for axis in _VERSION_AXES),
            _known(row["provider"], "provider", providers) or tuple(providers)[:1],
        )
        count += math.prod(map(len, axes))
        if count > MAX_TARGETS:
            raise node.error(f"the matrix has over {MAX_TARGETS:,} targets", "List fewer values.")
        overrides = read_variant(row["variant"], switches)
        for name, cuda, python, torch, provider in itertools.product(*axes):
            system = systems[name]
            gpu_archs = _versions(row["gpu_archs"]) or system.gpu_archs
            variant = {
                "system": name,
                "cuda_version": cuda,
                "python": python,
                "torch_provider": provider,
                "torch_series": torch,
                "gpu": "true" if gpu_archs else "false",
                "gpu_archs": " ".join(gpu_archs) or "none",
                **system.variant,
            }
            facts = (name, system.platform, cuda, python, torch, provider)
            locked, on_request = providers[provider]
            yield Target(*facts, gpu_archs, variant, locked, on_request=on_request), overrides


def select(targets: Sequence[Target], globs: Sequence[str], provider: str | None) -> list[Target]:
    """Return the targets that the globs name, each with its first usable provider."""
    providers = {target.provider for target in targets}
    if provider and provider not in providers:
        raise InputError(f"no target takes PyTorch from {provider!r}", suggest(provider, providers))
    chosen: dict[str, Target] = {}
    for glob in (glob.strip().lower() for glob in globs):
        named = [target for target in targets if fnmatchcase(target.id, glob)]
        offered = [t for t in named if (t.provider == provider if provider else not t.on_request)]
        usable = [target for target in offered if not target.excluded]
        if not named:
            raise _unknown(glob, targets)
        if not offered:
            others = " or ".join(sorted({target.provider for target in named}))
            lacks = (
                f"cannot take PyTorch from {provider}" if provider else "has no prebuilt PyTorch"
            )
            raise InputError(f"{glob} {lacks}", f"Pass --torch-from {others}.")
        if not usable:
            raise InputError(
                f"{glob} cannot be built",
                *dict.fromkeys(str(target.excluded) for target in offered),
                "`mpiforge targets` lists those that can.",
            )
        for target in usable:
            chosen.setdefault(target.id, target)
    return list(chosen.values())


def _unknown(glob: str, targets: Sequence[Target]) -> InputError:
    usable = [target for target in targets if not target.excluded]
    hint = suggest(glob, [target.id for target in usable])
    if glob in {target.system for target in usable} or not hint.startswith("Did"):
        hint = suggest(glob, [f"'{target.system}-*'" for target in usable])
    return InputError(f"unknown target {glob!r}", hint, "`mpiforge targets` lists them all.")
