"""A folder that conda can install from, holding only packages that passed their tests.

A package enters in three atomic steps: its record, its file, the index. A record without a file
only reserves a build number, and `repair` indexes a file that the index lacks.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpiforge.base import conda, files
from mpiforge.channel import repodata
from mpiforge.channel.records import RECORD_SUFFIX, Record, parse_record
from mpiforge.errors import InputError, MpiforgeError

MIRROR_SUFFIX = ".mirror.json"
_REWRITE = "Delete it, and `mpiforge build` writes it anew."
_OUR_FILE = re.compile(r"(.+)-[^-]+-[^-]*h[0-9a-f]{10}_(\d+)\.conda")


@dataclass(frozen=True)
class Contents:
    # Oldest first.
    records: Sequence[Record]
    # The highest build number ever used for each package name.
    last_numbers: Mapping[str, int]


@dataclass(frozen=True)
class Channel:
    root: Path

    def path_of(self, record: Record) -> Path:
        return self.root / record.subdir / record.file

    def urls(self) -> list[str]:
        """Return its address for a solver, or nothing while it has no index."""
        return (
            [self.root.resolve().as_uri()] if (self.root / "noarch/repodata.json").exists() else []
        )

    def lock(self, waiting: str) -> AbstractContextManager[int]:
        """Hold this around every change."""
        return files.locked(self.root / ".lock", waiting)

    def contents(self) -> Contents:
        paths = sorted(self.root.glob(f"*/[!.]*{RECORD_SUFFIX}"))
        records = [parse_record(path.read_bytes(), str(path)) for path in paths]
        # Files count too, in case their records were lost.
        named = (_OUR_FILE.fullmatch(path.name) for path in self.root.glob("*/*.conda"))
        used = [(found[1], int(found[2])) for found in named if found]
        numbers = dict(sorted(used + [(r.package, r.build_number) for r in records]))
        present = (record for record in records if self.path_of(record).is_file())
        return Contents(sorted(present, key=lambda record: record.build_number), numbers)

    def verify(self, record: Record) -> Path:
        """Return a package's path, having checked that it still holds what was built."""
        path = self.path_of(record)
        if files.sha256(path) != record.sha256:
            raise MpiforgeError(
                f"{path} has changed since it was built",
                "Run `mpiforge build` for its target, which replaces it, or delete it.",
            )
        return path

    def damaged(self, in_use: Iterable[Record]) -> list[Path]:
        """Return the files that no longer hold what was put there.

        Those `in_use` and the mirrored ones are read whole. Of earlier builds, which can add up
        to many gigabytes, only those whose size has changed are.
        """
        resized = {path for path, entry in self._listed().items() if not _is_whole(path, entry)}
        suspects = [*in_use, *(r for r in self.contents().records if self.path_of(r) in resized)]
        expected = {self.path_of(record): record.sha256 for record in suspects}
        expected |= {path: entry["sha256"] for path, entry in self.mirrored().items()}
        return [p for p, sha256 in expected.items() if p.is_file() and files.sha256(p) != sha256]

    def write_record(self, record: Record) -> None:
        files.write_text(self.root / record.record_name, record.to_text())

    def promote(self, package: Path, record: Record) -> None:
        if self.path_of(record).exists():
            raise MpiforgeError(f"{self.path_of(record)} exists, and a package is never replaced")
        self.write_record(record)
        with files.replacing(self.path_of(record)) as partial:
            shutil.copyfile(package, partial)
        self.repair([record.subdir])

    def mirrored(self) -> dict[Path, dict[str, Any]]:
        """Return the index entry of each package that was copied from another channel."""
        notes = self.root.glob(f"*/[!.]*{MIRROR_SUFFIX}")
        copies = {note.with_name(note.name.removesuffix(MIRROR_SUFFIX)): note for note in notes}
        return {copy: _read_json(note) for copy, note in copies.items() if copy.exists()}

    def add_mirrored(self, package: Path, entry: Mapping[str, Any]) -> None:
        path = self.root / entry["subdir"] / package.name
        files.write_text(path.with_name(path.name + MIRROR_SUFFIX), json.dumps(entry, indent=2))
        with files.replacing(path) as partial:
            shutil.copyfile(package, partial)
        self.repair([entry["subdir"]])

    def is_indexed(self) -> bool:
        """Whether the indexes list all our packages, and only files that are whole."""
        listed = self._listed()
        ours = (*map(self.path_of, self.contents().records), *self.mirrored())
        return (
            bool(self.urls())
            and all(path in listed for path in ours)
            and all(_is_whole(path, entry) for path, entry in listed.items())
        )

    def repair(self, subdirs: Iterable[str]) -> None:
        """Make each index list the recorded packages, and nothing whose file is gone."""
        records = self.contents().records
        indexed = (index.parent.name for index in self.root.glob("*/repodata.json"))
        for subdir in dict.fromkeys(("noarch", *subdirs, *(r.subdir for r in records), *indexed)):
            folder = self.root / subdir
            for partial in folder.glob(".*.partial"):
                partial.unlink()
            index = self._index(subdir)
            listed = {f: e for f, e in repodata.entries(index).items() if _is_whole(folder / f, e)}
            listed |= {p.name: entry for p, entry in self.mirrored().items() if p.parent == folder}
            updated = repodata.with_entries(index, self._completed(listed, records, subdir))
            if updated != index or not (folder / "repodata.json").exists():
                for name in repodata.DERIVED:
                    (folder / name).unlink(missing_ok=True)
                files.write_text(folder / "repodata.json", repodata.to_text(updated))

    def entries(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return each record's index entry by its name, also where a crash left it unlisted."""
        found: dict[str, Any] = {}
        for subdir in {record.subdir for record in records}:
            listed = self._completed(repodata.entries(self._index(subdir)), records, subdir)
            found |= {f"{subdir}/{file}": entry for file, entry in listed.items()}
        return found

    def _completed(
        self, listed: dict[str, Any], records: Sequence[Record], subdir: str
    ) -> dict[str, Any]:
        missing = [r for r in records if r.subdir == subdir and r.file not in listed]
        return listed | index_entries([self.verify(record) for record in missing], subdir)

    def _listed(self) -> dict[Path, Any]:
        return {
            index.parent / file: entry
            for index in self.root.glob("*/repodata.json")
            for file, entry in repodata.entries(self._index(index.parent.name)).items()
        }

    def _index(self, subdir: str) -> dict[str, Any]:
        path = self.root / subdir / "repodata.json"
        data = path.read_bytes() if path.exists() else None
        return repodata.parse(data, subdir, str(path), _REWRITE)


def _is_whole(package: Path, entry: Mapping[str, Any]) -> bool:
    return package.exists() and entry.get("size") in (None, package.stat().st_size)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged", _REWRITE) from None


def index_entries(packages: Sequence[Path], subdir: str) -> dict[str, Any]:
    """Index copies elsewhere, because the indexer does not write atomically."""
    if not packages:
        return {}
    with tempfile.TemporaryDirectory(prefix="mpiforge-") as scratch:
        conda.make_channel(Path(scratch), [(subdir, package) for package in packages])
        index = json.loads(Path(scratch, subdir, "repodata.json").read_bytes())
        return dict(index["packages.conda"])
