"""Unpacks a wheel or a conda package, and reads what it declares."""

import json
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mpiforge.base import conda
from mpiforge.config import Target
from mpiforge.errors import InputError, MpiforgeError

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, yaml.YAMLError)


@dataclass(frozen=True)
class Unpacked:
    # Paths inside the package, without its metadata.
    files: dict[str, Path]
    conda_requirements: tuple[str, ...] = ()
    # Limits on packages that it does not need itself, such as the CUDA version.
    conda_constraints: tuple[str, ...] = ()
    wheel_requirements: tuple[str, ...] = ()
    # Globs for libraries that the recipe says may be absent.
    optional_libraries: tuple[str, ...] = ()
    # Build prefixes that conda rewrites when it installs.
    placeholders: tuple[str, ...] = ()


def unpack(package: Path, folder: Path, target: Target) -> Unpacked:
    name = package.name.lower()
    if not name.endswith((".whl", ".conda", ".tar.bz2")):
        raise InputError(
            f"{package} is not a wheel or a conda package", "Pass a .whl, .conda or .tar.bz2 file."
        )
    try:
        return _wheel(package, folder, target) if name.endswith(".whl") else _conda(package, folder)
    except (*_DAMAGE, FileNotFoundError, RuntimeError) as error:
        raise InputError(
            f"{package} is cut short, or is not the kind of package that its name says",
            str(error).replace(f"{folder}/", ""),
            "Download or build it again.",
        ) from None


def _files(folder: Path) -> dict[str, Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or path.is_file())
    return {str(path.relative_to(folder)): path for path in paths}


def _wheel(package: Path, folder: Path, target: Target) -> Unpacked:
    with zipfile.ZipFile(package) as wheel:
        if sum(member.file_size for member in wheel.infolist()) > shutil.disk_usage(folder).free:
            raise MpiforgeError(
                f"{package} does not fit in {folder.parent} when unpacked",
                "Free some space, or pass --cache with a folder elsewhere.",
            )
        wheel.extractall(folder)
    if not (metadata := next(folder.glob("*.dist-info/METADATA"), None)):
        raise ValueError("it has no METADATA")
    lines = BytesHeaderParser().parsebytes(metadata.read_bytes()).get_all("Requires-Dist", [])
    there = {
        "platform_machine": target.machine,
        "python_version": target.python,
        "python_full_version": f"{target.python}.0",
    }
    names = tuple(
        canonicalize_name(requirement.name)
        for requirement in map(Requirement, lines)
        if not requirement.marker or requirement.marker.evaluate(there)
    )
    return Unpacked(_files(folder), wheel_requirements=names)


def _conda(package: Path, folder: Path) -> Unpacked:
    conda.extract(package, folder)
    info = folder / "info"
    index = json.loads((info / "index.json").read_bytes())
    paths = json.loads((info / "paths.json").read_bytes())["paths"]
    optional = []
    if (recipe := info / "recipe/rendered_recipe.yaml").exists():
        build = yaml.safe_load(recipe.read_bytes())["recipe"].get("build", {})
        optional = build.get("dynamic_linking", {}).get("missing_dso_allowlist", [])
    return Unpacked(
        {name: path for name, path in _files(folder).items() if not name.startswith("info/")},
        conda_requirements=tuple(index.get("depends", ())),
        conda_constraints=tuple(index.get("constrains", ())),
        optional_libraries=tuple(str(glob).rpartition("/")[2] for glob in optional),
        placeholders=tuple({p["prefix_placeholder"] for p in paths if "prefix_placeholder" in p}),
    )
