"""Solving, installing and indexing conda packages, through py-rattler."""

import asyncio
import errno
import json
import os
import re
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import rattler
from rattler import package_streaming
from rattler.index import index_fs

from mpiforge import settings
from mpiforge.base import files
from mpiforge.errors import InputError, MpiforgeError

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


def check_spec(spec: str) -> None:
    """A spec names no channel or file, which a machine without a network would not find."""
    try:
        # Read as leniently as conda does, and then the result must make sense.
        rattler.MatchSpec(str(rattler.MatchSpec(spec)), strict=True)
        is_valid = bool(re.fullmatch(r"\w[^:/\n]*", spec))
    except Exception:
        is_valid = False
    if not is_valid:
        raise InputError("expected a package's name", "A version may follow, as in 'NAME>=1.2'.")


def default_host() -> str:
    """Return the host from which clients take a channel that is given by its name alone."""
    return urlsplit(rattler.Channel("conda-forge").base_url).netloc


def pinned_spec(name: str, pin: str) -> str:
    """Join a name and a variant's value, in which 3.12 means any 3.12 release."""
    return f"{name} {pin}.*" if re.fullmatch(r"[\w.]+", pin) else f"{name} {pin}"


def _virtual_packages() -> list[rattler.GenericVirtualPackage]:
    return [package.into_generic() for package in rattler.VirtualPackage.detect()]


def this_platform() -> str:
    return str(rattler.Subdir.current())


def has_cuda() -> bool:
    return any(package.name.normalized == "__cuda" for package in _virtual_packages())


def solve(
    specs: Sequence[str],
    channels: Sequence[str],
    platform: str,
    virtual: Mapping[str, str],
    *,
    constraints: Sequence[str] = (),
    with_pip: bool = False,
    preferred: Sequence[rattler.RepoDataRecord] = (),
) -> list[rattler.RepoDataRecord]:
    """Solve for this machine, with the virtual packages in `virtual` added or overridden.

    `with_pip` makes Python need pip, as conda does. The `preferred` builds are kept if they fit.
    """
    packages = [p for p in _virtual_packages() if p.name.normalized not in virtual] + [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in virtual.items()
    ]
    return _run(
        lambda: rattler.solve(
            channels,
            # Given text, the solver would refuse conda's NAME=VERSION=BUILD.
            [rattler.MatchSpec(spec) for spec in specs],
            platforms=[rattler.Subdir(platform), rattler.Subdir("noarch")],
            gateway=rattler.Gateway(client=_client()),
            locked_packages=preferred,
            virtual_packages=packages,
            constraints=[rattler.MatchSpec(spec) for spec in constraints],
            add_pip_as_python_dependency=with_pip,
        ),
        f"cannot solve {', '.join(specs)} for {platform}",
        _NETWORK_REMEDY,
    )


def search(spec: str, channels: Sequence[str], subdir: str) -> list[dict[str, Any]]:
    """Return the index entries that match, each with its `url`."""
    found = _run(
        lambda: rattler.Gateway(client=_client()).query(
            channels, [rattler.Subdir(subdir)], [spec], recursive=False
        ),
        f"cannot look up {spec} for {subdir}",
        _NETWORK_REMEDY,
    )
    return [entry_of(record) for records in found for record in records]


def entry_of(record: rattler.RepoDataRecord) -> dict[str, Any]:
    return dict(json.loads(record.to_json()))


def extract(package: Path, folder: Path) -> None:
    """Raises ValueError if the file is not a whole conda package."""
    try:
        package_streaming.extract(package, folder)
    except Exception as error:
        if "No space left" in str(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder) from None
        raise ValueError(str(error)) from None


def summary(package: Path) -> str:
    async def read() -> bytes | None:
        archive = await package_streaming.PackageArchive.from_path(package)
        return await archive.read_file("info/about.json")

    about = json.loads(_run(read, f"cannot read {package}") or "{}")
    return str(about.get("summary") or "")


def install(
    packages: list[rattler.RepoDataRecord],
    prefix: Path,
    platform: str,
    *,
    written_prefix: str | None = None,
    check_cache: bool = False,
) -> None:
    """Make the prefix hold exactly these packages.

    `written_prefix` goes into the files in place of the real one. `check_cache` downloads a
    package again if its cached files have changed.
    """
    validation = rattler.ValidationMode.full() if check_cache else rattler.ValidationMode.skip()
    _run(
        lambda: rattler.install(
            packages,
            prefix,
            platform=rattler.Subdir(platform),
            show_progress=False,
            alternative_target_prefix=written_prefix,
            client=_client(),
            package_cache=rattler.PackageCache.new_layered([_package_cache()], False, validation),
        ),
        f"cannot install into {prefix}",
        _NETWORK_REMEDY,
    )


def installed(prefix: Path) -> list[rattler.PrefixRecord]:
    packages = []
    for path in sorted(prefix.glob("conda-meta/*.json")):
        try:
            packages.append(rattler.PrefixRecord.from_path(path))
        except Exception:
            raise InputError(f"{path} is damaged", "Install into a new folder.") from None
    return packages


def note_requests(prefix: Path, specs: Mapping[str, str]) -> None:
    """Keep each spec with the package of its name. py-rattler 0.30's `install` fails to."""
    for package in installed(prefix):
        spec = specs.get(package.name.normalized)
        if spec and package.requested_specs != [spec]:
            package.requested_specs = [spec]
            name = f"{package.name.normalized}-{package.version}-{package.build}.json"
            with files.replacing(prefix / "conda-meta" / name) as partial:
                package.write_to_path(partial, pretty=True)


def requests(packages: Sequence[rattler.PrefixRecord]) -> dict[str, str]:
    """Return, by name, the specs that keep an environment's packages in it.

    Not every installer notes what was asked for, so a package that the others do not bring counts
    too: one that nothing needs, or one of several that need only each other.
    """
    specs = {
        spec_name(spec): spec
        for package in packages
        for spec in filter(None, (package.requested_spec, *package.requested_specs))
        if spec != "None"
    }
    needs = {p.name.normalized: set(map(spec_name, p.depends)) for p in packages}
    brought = {*specs, *(needs.keys() - set().union(*needs.values()))}
    roots = set(brought)
    while more := {name for user in brought for name in needs.get(user, ())} - brought:
        brought |= more
    return {name: name for name in roots | (needs.keys() - brought)} | specs


def python_series(packages: Sequence[rattler.RepoDataRecord]) -> str | None:
    """Return the version that names Python's folder of packages, such as 3.12."""
    versions = (str(p.version) for p in packages if p.name.normalized == "python")
    return next((".".join(version.split(".")[:2]) for version in versions), None)


def _package_cache() -> Path:
    """Return the folder that rattler-build and pixi use too."""
    shared = settings.user_caches() / "rattler/cache"
    return Path(os.environ.get("RATTLER_CACHE_DIR") or shared, "pkgs")


def _client() -> rattler.Client:
    """Signs in as pixi and rattler-build do."""
    return rattler.Client.default_client()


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
