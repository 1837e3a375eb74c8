"""Solving, installing and indexing conda packages, through py-rattler."""

import asyncio
import os
import re
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import rattler
from rattler.index import index_fs

from mpiforge.errors import MpiforgeError
from mpiforge.targets import Target

_T = TypeVar("_T")
_NETWORK_REMEDY = "Check that the channels can be reached, and that they hold these packages."


def _run(start: Callable[[], Awaitable[_T]], failure: str, remedy: str = "") -> _T:
    async def wait() -> _T:
        return await start()

    try:
        return asyncio.run(wait())
    # py-rattler's errors share no base class.
    except Exception as error:
        cause = "\n".join(str(error).splitlines()[:20])
        raise MpiforgeError(failure, cause, remedy) from None


def spec_name(spec: str) -> str:
    name = rattler.MatchSpec(spec).name
    package = name.as_package_name() if name else None
    return package.normalized if package else spec


def pinned_spec(name: str, pin: str) -> str:
    """Join a name and a variant's value, in which 3.12 means any 3.12 release."""
    return f"{name} {pin}.*" if re.fullmatch(r"[\w.]+", pin) else f"{name} {pin}"


def _virtual_packages() -> list[rattler.GenericVirtualPackage]:
    return [package.into_generic() for package in rattler.VirtualPackage.detect()]


def pretended_gpu(target: Target) -> dict[str, str]:
    """Return the virtual package that lets a machine without a GPU build for one."""
    if target.gpu_archs and all(p.name.normalized != "__cuda" for p in _virtual_packages()):
        return {"__cuda": target.cuda}
    return {}


def solve(
    specs: Sequence[str], channels: Sequence[str], platform: str, virtual: Mapping[str, str]
) -> list[rattler.RepoDataRecord]:
    """Solve for this machine, with the virtual packages in `virtual` added or overridden."""
    packages = [p for p in _virtual_packages() if p.name.normalized not in virtual] + [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in virtual.items()
    ]
    return _run(
        lambda: rattler.solve(
            channels,
            specs,
            platforms=[rattler.Subdir(platform), rattler.Subdir("noarch")],
            virtual_packages=packages,
        ),
        f"cannot solve {', '.join(specs)} for {platform}",
        _NETWORK_REMEDY,
    )


def install(packages: list[rattler.RepoDataRecord], prefix: Path) -> None:
    _run(
        lambda: rattler.install(packages, prefix, show_progress=False),
        f"cannot install into {prefix}",
        _NETWORK_REMEDY,
    )


def make_channel(root: Path, packages: Sequence[tuple[str, Path]]) -> None:
    """Make a throwaway channel of packages, each given with its subdir."""
    (root / "noarch").mkdir(parents=True, exist_ok=True)
    for subdir, package in packages:
        (root / subdir).mkdir(exist_ok=True)
        try:
            os.link(package, root / subdir / package.name)
        except OSError:
            shutil.copyfile(package, root / subdir / package.name)
    _run(lambda: index_fs(root, write_zst=False, write_shards=False), f"cannot index {root}")
