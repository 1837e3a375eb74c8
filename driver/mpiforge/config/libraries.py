"""What libraries.yaml says a machine, its GPU driver, its toolkit and PyPI packages provide."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from mpiforge.config.document import Node


@dataclass(frozen=True)
class Libraries:
    system: tuple[str, ...]
    driver: tuple[str, ...]
    toolkit: tuple[str, ...]
    # Globs for a PyPI name, each with the libraries that it brings.
    wheels: Mapping[str, tuple[str, ...]]
    # Folders that exist on the target, and so may stand in a search path.
    folders: tuple[str, ...]


def read_libraries(node: Node) -> Libraries:
    fields = node.fields(optional=("system", "driver", "toolkit", "wheels", "folders"))
    wheels = {name: _globs(globs) for name, globs in fields.pop("wheels").names().items()}
    return Libraries(wheels=wheels, **{name: _globs(globs) for name, globs in fields.items()})


def _globs(node: Node) -> tuple[str, ...]:
    return tuple(glob for item in node.items() for glob in item.texts())


def is_among(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
