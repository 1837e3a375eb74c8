"""Lists this host's packages, by the names of their records. Reading all would take seconds."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pytorch_mpi.agent.calls import remote

_RECORD = re.compile(r"([^-]+)-([^-]+)(?:-.*)?\.(?:dist|egg)-info")


@remote
def list_packages(python_path: Sequence[str]) -> list[dict[str, str]]:
    """Return the versions of Python's packages, and those of conda's with their builds."""
    installed: dict[str, str] = {}
    for folder in reversed(_search_path(python_path)):
        # A copy over an older environment leaves two records of one package.
        versions: dict[str, list[str]] = {}
        for record, name, version in _records(folder):
            commit = _origin(record)[0]
            versions.setdefault(name, []).append(f"{version} at {commit}" if commit else version)
        installed |= {name: " and ".join(each) for name, each in versions.items()}
    return [installed, of_conda()]


def of_conda() -> dict[str, str]:
    builds: dict[str, list[str]] = {}
    for record in sorted(Path(sys.prefix).glob("conda-meta/*-*-*.json")):
        name, *build = record.stem.rsplit("-", 2)
        builds.setdefault(name, []).append(" ".join(build))
    return {name: " and ".join(each) for name, each in builds.items()}


def find_search_path(python_path: Sequence[str]) -> list[str]:
    """Return where the program's imports are looked for, with the sources of editable installs."""
    folders = _search_path(python_path)
    projects = [_origin(record)[1] for folder in folders for record, _, _ in _records(folder)]
    sources = (each for project in filter(None, projects) for each in (project, f"{project}/src"))
    return [*folders, *sources]


def _search_path(python_path: Sequence[str]) -> list[str]:
    """The job's PYTHONPATH takes the place of the one that this process was started with."""
    own = set(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    return [*python_path, *(folder for folder in sys.path if folder and folder not in own)]


def _records(folder: str) -> Iterator[tuple[Path, str, str]]:
    with suppress(OSError):
        for entry in sorted(os.listdir(folder)):  # noqa: PTH208
            if found := _RECORD.fullmatch(entry):
                yield Path(folder, entry), re.sub(r"[_.]+", "-", found[1]).lower(), found[2]


def _origin(record: Path) -> tuple[str, str]:
    """Return the commit that pip has installed, and the folder of an editable install.

    See https://packaging.python.org/en/latest/specifications/direct-url-data-structure/.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        origin = json.loads((record / "direct_url.json").read_bytes())
        is_editable = origin.get("dir_info", {}).get("editable")
        folder = unquote(urlsplit(origin["url"]).path) if is_editable else ""
        return origin.get("vcs_info", {}).get("commit_id", "")[:12], folder
    return "", ""
