"""The format of a subdir's repodata.json."""

import json
from collections.abc import Mapping
from typing import Any

from mpiforge.errors import InputError

Entry = Mapping[str, Any]

# Other indexers write these, and clients would prefer a stale one to our repodata.json.
DERIVED = (
    "repodata.json.zst",
    "repodata.json.bz2",
    "current_repodata.json",
    "repodata_shards.msgpack.zst",
)
_SECTIONS = ("packages", "packages.conda")


def name_in(subdir: str) -> str:
    return f"{subdir}/repodata.json"


def parse(
    data: bytes | None,
    subdir: str,
    where: str,
    remedy: str = "Restore it, or index the channel again.",
) -> dict[str, Any]:
    """Read an index. None stands for one that does not exist yet."""
    empty = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": {}}
    if data is None:
        return empty | {"repodata_version": 1}
    try:
        index = empty | json.loads(data)
        if all(isinstance(entry, dict) for entry in entries(index).values()):
            return dict(index)
    except (ValueError, TypeError):
        pass
    raise InputError(f"{where} is damaged", remedy)


def entries(index: Mapping[str, Any]) -> dict[str, Any]:
    return {file: entry for name in _SECTIONS for file, entry in {**(index[name] or {})}.items()}


def with_entries(index: Mapping[str, Any], listed: Mapping[str, Entry]) -> dict[str, Any]:
    """Return the index with exactly these packages, and all its other keys."""
    return {
        **index,
        "packages": {file: e for file, e in listed.items() if not file.endswith(".conda")},
        "packages.conda": {file: e for file, e in listed.items() if file.endswith(".conda")},
    }


def to_text(index: Mapping[str, Any]) -> str:
    return json.dumps(index, indent=1, sort_keys=True)
