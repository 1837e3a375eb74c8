"""What exports.yaml says goes into a wheel, and which image and runner suit each target."""

from collections.abc import Mapping
from dataclasses import dataclass

from mpiforge.config.document import Node
from mpiforge.config.matching import Match, read_match
from mpiforge.config.targets import FACTS

IMAGE = r"\w[\w./:@-]*"
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_LISTS = ("carries", "tools", "files", "avoid", "from_system")


@dataclass(frozen=True)
class WheelRules:
    package: str
    test: str
    carries: tuple[str, ...]
    links: tuple[str, ...]
    tools: tuple[str, ...]
    files: tuple[str, ...]
    avoid: tuple[str, ...]
    from_system: tuple[str, ...]
    copies: Mapping[str, str]
    commands: tuple[str, ...]
    prefix_variables: tuple[str, ...]
    build_variables: tuple[str, ...]


@dataclass(frozen=True)
class Image:
    match: Match
    # Without one, the reason says why.
    base: str | None
    reason: str
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Runner:
    match: Match
    labels: tuple[str, ...]
    minutes: int


@dataclass(frozen=True)
class Exports:
    wheel: WheelRules | None
    images: tuple[Image, ...]
    runners: tuple[Runner, ...]


def read_exports(wheel: Node, images: Node, runners: Node) -> Exports:
    return Exports(
        _read_wheel(wheel) if wheel.value else None,
        tuple(map(_read_image, images.items())),
        tuple(map(_read_runner, runners.items())),
    )


def _names(node: Node) -> tuple[str, ...]:
    return tuple(item.text(_NAME, "a name of letters, digits and _") for item in node.items())


def _read_wheel(node: Node) -> WheelRules:
    named = ("commands", "prefix_variables", "build_variables")
    fields = node.fields(
        "package", "test", "carries", optional=(*_LISTS, *named, "copies", "links")
    )
    return WheelRules(
        package=fields["package"].text().lower(),
        test=fields["test"].text(),
        links=tuple(
            item.text(r"[\w.-]+", "a package's name").lower() for item in fields["links"].items()
        ),
        copies={copy: original.text() for copy, original in fields["copies"].entries().items()},
        **{name: fields[name].texts() for name in _LISTS},
        **{name: _names(fields[name]) for name in named},
    )


def _read_image(node: Node) -> Image:
    fields = node.fields("match", optional=("base", "reason", "environment"))
    environment = {
        Node(name, value.path, value.line).text(_NAME, "a variable's name"): value.text(
            r"[\w.,:/=@+-]+", "a value without spaces or quotes"
        )
        for name, value in fields["environment"].entries().items()
    }
    return Image(
        read_match(fields["match"], FACTS),
        fields["base"].text(IMAGE, "an image's name") if fields["base"].value else None,
        fields["reason"].text() if fields["reason"].value else "",
        environment,
    )


def _read_runner(node: Node) -> Runner:
    fields = node.fields("match", "labels", "minutes")
    label = rf"([\w.-]|\{{({'|'.join(FACTS)})\}})+"
    return Runner(
        read_match(fields["match"], FACTS),
        tuple(
            item.text(label, "a label like orin or {system}") for item in fields["labels"].items()
        ),
        int(fields["minutes"].text(r"[1-9][0-9]{0,4}", "a number of minutes")),
    )
