"""What the user asked for, and where things are kept."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the data inside the package; a checkout has it at the top.
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent.parent


def project_version() -> str:
    return metadata.version("mpiforge")


def user_caches() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def default_cache() -> Path:
    return user_caches() / "mpiforge"


@dataclass(frozen=True)
class Settings:
    targets: tuple[str, ...] = ()
    torch_from: str | None = None
    channel: Path = Path("channel")
    # Published channels whose packages take the place of builds.
    reuse: tuple[str, ...] = ()
    recipes: Path = DATA / "recipes"
    variants: tuple[Path, ...] = ()
    # "upstream" or "debian". None takes upstream, and Debian where that cannot be reached.
    sources: str | None = None
    local_sources: Mapping[str, Path] = field(default_factory=dict)
    source_versions: Mapping[str, str] = field(default_factory=dict)
    cuda_home: Path | None = None
    refresh: bool = False
    builder: str = "rattler-build"
    jobs: int | None = None
    no_gpu_tests: bool = False
    cache: Path = field(default_factory=default_cache)
    logs: Path = Path("build/logs")

    def __post_init__(self) -> None:
        # Builders run in other folders.
        object.__setattr__(self, "cache", self.cache.resolve())

    @property
    def ccache(self) -> Path:
        return Path(os.getenv("CCACHE_DIR") or self.cache / "ccache").resolve()
