"""Brings files from all hosts to this machine. No file is written over, here or there.

A host's manifest tells a copy that sync has left there from what a job has written since. What now
equals this machine's is entered in it, so that a later sync may replace it, and a share hide it.
"""

import os
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.agent.files.manifest import EQUAL, FOLDER_DIGEST, NO_STAMP, OWN_PREFIX, SENT, Entry
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import CommandError, InputError, excerpt
from pytorch_mpi.findings import Finding, sanitize, some
from pytorch_mpi.jobs.survey import without_this_machine
from pytorch_mpi.share import versions
from pytorch_mpi.sync import files, rsync, survey, visits
from pytorch_mpi.sync.files import Tree
from pytorch_mpi.sync.originals import Originals
from pytorch_mpi.sync.survey import Seen
from pytorch_mpi.sync.visits import Progress, Visit


class Shares(NamedTuple):
    """The folders that jobs share."""

    running: Sequence[str]
    # By host and folder, the time until which it saw this machine's files there.
    ended: Mapping[tuple[str, str], float]

    def have_shown(self, host: str, path: str) -> bool:
        """Whether it has seen this machine's version, and so has written its own since."""
        return any(
            name == host and files.is_within(path, folder) and os.lstat(path).st_ctime <= end
            for (name, folder), end in self.ended.items()
        )


class Version(NamedTuple):
    """One host's, of one file."""

    digest: str
    # Those that it has had in common with this machine.
    common: Collection[str] = ()
    # Whether an earlier collect has put it beside this machine's.
    is_beside: bool = False


def choose(ours: str | None, theirs: Mapping[str, Version]) -> tuple[str | None, list[str]]:
    """Return the host whose version takes the file's name, and those whose go beside it."""
    others = {h: each for h, each in theirs.items() if each.digest != ours and not each.is_beside}
    written = {host: each for host, each in others.items() if each.digest not in each.common}
    wanted = written or (others if ours is None else {})
    if not wanted:
        return None, []
    first = next(iter(wanted))
    differing = [host for host, each in wanted.items() if each.digest != wanted[first].digest]
    # A job has rewritten its shard, and the old one must not be loaded with the other new ones.
    is_successor = not differing and any(ours in each.common for each in wanted.values())
    return (first, differing) if ours is None or is_successor else (None, list(wanted))


def collect(
    hosts: Sequence[Host], paths: Sequence[Path], shares: Shares, progress: Progress
) -> list[Visit]:
    named = files.checked_paths(paths, shares.running)
    if not (others := without_this_machine(hosts)):
        return []
    visits.require_programs("rsync")
    with visits.visiting(others) as ((here, *there), pool):
        here.lock(progress)
        # The description also finds a host that cannot be reached, or that lacks a program.
        visits.on_each(pool, there, lambda visit: visit.description)
        visits.on_each(pool, there, lambda visit: visit.lock(progress))
        unknown = [p for p in named if not _Collection(p, shares, here, progress).run(there, pool)]
    if unknown and not any(visit.has_failed for visit in there):
        raise InputError(
            f"no host has {_some(unknown)}", "Check the name, and the folder that you are in."
        )
    return there


@dataclass
class _Holding:
    """What one host has of the path, and what comes from there."""

    manifest: survey.Manifest
    files: dict[str, Seen]
    is_folder: bool
    # Each with whether it takes the file's name.
    wanted: dict[str, bool] = field(default_factory=dict)
    # Those that have taken it.
    named: set[str] = field(default_factory=set)


class _Collection:
    def __init__(self, path: str, shares: Shares, here: Visit, progress: Progress) -> None:
        self._path, self._here, self._progress = path, here, progress
        self._machine, self._shares = here.description, shares
        self._tree = Tree(
            Path(path).parent, [], left_out=shares.running, only=frozenset([Path(path).name])
        )
        self._holdings: dict[Visit, _Holding] = {}

    def run(self, there: Sequence[Visit], pool: Executor) -> bool:
        """Return whether any machine has the path."""
        visits.on_each(pool, there, self._look)
        self._holdings = {each: self._holdings[each] for each in there if each in self._holdings}
        is_folder = any(each.is_folder for each in self._holdings.values())
        self._root = self._path if is_folder else files.parent_of(self._path)
        self._originals = Originals(Tree(Path(self._root), []), lambda _: None)
        self._plan()
        visits.on_each(pool, there, self._fetch)
        for visit in (each for each in there if not each.has_failed):
            self._place(visit)
        visits.on_each(pool, there, self._enter)
        has_any = any(each.files for each in self._holdings.values())
        return is_folder or has_any or os.path.lexists(self._path)

    def _look(self, visit: Visit) -> None:
        self._progress(visit.host.name, "reads its files")
        manifest = survey.Manifest(visit.shell, self._tree)
        # With the slash, a link to a folder is followed.
        inside = survey.scan(visit.shell, [f"{self._path}/"])
        found = {
            path: seen
            for path, seen in (inside or survey.scan(visit.shell, [self._path])).items()
            if seen.digest not in (FOLDER_DIGEST, survey.SPECIAL)
            and path == os.path.normpath(path)
            and self._tree.covers(path)
        }
        found = survey.read(visit.shell, survey.recall(found, manifest.entries))
        unread = [path for path, seen in found.items() if seen.digest == survey.UNREAD]
        if unread := unread + survey.find_closed(visit.shell, f"{self._path}/"):
            cause, remedy = f"it cannot read {_some(unread)}", "Make them readable there."
            visit.findings.append(Finding(visit.host.name, "files", cause, remedy))
        found = {path: seen for path, seen in found.items() if seen.digest != survey.UNREAD}
        self._holdings[visit] = _Holding(manifest, found, bool(inside))

    def _plan(self) -> None:
        named = {visit.host.name: holding for visit, holding in self._holdings.items()}
        pairs = [(path, host) for host, holding in named.items() for path in holding.files]
        candidates = {pair: versions.existing(*pair) for pair in pairs}
        here = self._read({name for names in candidates.values() for name in names})
        for path in sorted({path for path, _ in pairs}):
            theirs = {}
            for host, holding in named.items():
                if seen := holding.files.get(path):
                    is_beside = seen.digest in map(here.get, candidates[path, host])
                    common, entry = _common(holding, path), holding.manifest.entries.get(path)
                    is_new = not entry or entry.digest != seen.digest
                    if is_new and path in here and self._shares.have_shown(host, path):
                        common.append(here[path])
                    theirs[host] = Version(seen.digest, common, is_beside)
            first, beside = choose(here.get(path), theirs)
            for host in filter(None, (first, *beside)):
                named[host].wanted[path] = host == first
        self._require_room()

    def _require_room(self) -> None:
        needed = 0
        for visit, holding in self._holdings.items():
            for path in holding.wanted:
                staged = self._staged(visit, path)
                arrived = staged.lstat().st_size if os.path.lexists(staged) else 0
                needed += max(0, holding.files[path].size - arrived)
        place = next(
            each for each in (Path(self._root), *Path(self._root).parents) if each.is_dir()
        )
        if needed > (free := shutil.disk_usage(place).free):
            raise CommandError(
                f"{_some([self._path])} needs {needed / 1e6:,.1f} MB more on this machine, and "
                f"{free / 1e6:,.1f} MB are free",
                "Make room here, or collect less at a time.",
            )

    def _fetch(self, visit: Visit) -> None:
        if wanted := self._holdings[visit].wanted:
            stage = self._staged(visit, self._root)
            stage.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._progress(visit.host.name, "0%")
            rsync.fetch(
                visit.shell,
                visit.find_rsync(self._machine)(),
                self._root,
                sorted(wanted),
                str(stage),
                lambda percentage: self._progress(visit.host.name, f"{percentage}%"),
            )
        self._progress(visit.host.name, "100%")

    def _place(self, visit: Visit) -> None:
        holding, host, stage = (
            self._holdings[visit],
            visit.host.name,
            self._staged(visit, self._root),
        )
        arrived = [path for path in holding.wanted if os.path.lexists(self._staged(visit, path))]
        if arrived:
            # After a loss of power, a file in its place must not be empty.
            self._here.shell.run(f"sync -f {shlex.quote(str(stage))}")
        placed, earlier, blocked = {}, [], []
        # Links come last, so that nothing is written through one that has just come.
        for path in sorted(arrived, key=lambda path: self._staged(visit, path).is_symlink()):
            try:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                blocked.append(path)
                continue
            placed[path] = path if holding.wanted[path] else versions.free_name(path, host)
            if os.path.lexists(placed[path]):
                earlier.append(versions.free_name(path, self._machine.name))
                Path(path).rename(earlier[-1])
            shutil.move(self._staged(visit, path), placed[path])
        shutil.rmtree(stage, ignore_errors=True)
        holding.named = {path for path, place in placed.items() if path == place}
        self._tell(visit, placed, earlier, blocked)

    def _tell(
        self, visit: Visit, placed: Mapping[str, str], earlier: list[str], blocked: list[str]
    ) -> None:
        holding, host = self._holdings[visit], visit.host.name
        size, count = sum(holding.files[path].size for path in placed), len(placed)
        what = (
            f"{count:,} file{'s' * (count > 1)}, {size / 1e6:,.1f} MB" if count else "no new file"
        )
        visit.summaries.append(f"{sanitize(self._path)} gave {what}")
        if earlier:
            visit.summaries.append(f"what its newer files replace is kept as {_some(earlier)}")
        if blocked:
            cause = f"a file here has the place of the folder of its {_some(blocked)}"
            visit.findings.append(Finding(host, "files", cause, "Rename that, and collect again."))
        if beside := [place for path, place in placed.items() if path != place]:
            cause = f"its versions differ, and are kept side by side, as {_some(beside)}"
            remedy = "Programs will read the others. Where its own is the right one, rename that."
            visit.findings.append(Finding(host, "files", cause, remedy, "warning"))
        here = self._read(placed.values())
        expected = {p: holding.files[p].digest for p in holding.wanted if p not in blocked}
        if unsteady := [p for p in expected if here.get(placed.get(p, "")) != expected[p]]:
            cause, remedy = f"{_some(unsteady)} changed there meanwhile", "Collect again."
            visit.findings.append(Finding(host, "files", cause, remedy, "warning"))

    def _enter(self, visit: Visit) -> None:
        holding = self._holdings[visit]
        here, entries = self._read(holding.files), dict(holding.manifest.entries)
        for path, seen in holding.files.items():
            if here.get(path) == seen.digest and seen.digest not in _common(holding, path):
                entries[path] = Entry(seen.stamp, seen.digest, {seen.digest: EQUAL})
            elif path in holding.named and here.get(path, seen.digest) != seen.digest:
                # It was still being written, and the finished one is to take its place.
                entries[path] = Entry(NO_STAMP, here[path], {here[path]: EQUAL})
            elif path in holding.wanted:
                # It stays the host's own, and is known to be older than a later share.
                origins = entries[path].origins if path in entries else {}
                entries[path] = Entry(seen.stamp, seen.digest, origins)
        holding.manifest.save(entries)

    def _read(self, paths: Collection[str]) -> dict[str, str]:
        found = self._originals.read(paths, lambda n: self._progress(visits.READING, f"{n}%"))
        return {path: original.digest for path, original in found.items()}

    def _staged(self, visit: Visit, path: str) -> Path:
        """What an interrupted collect has left there is the start of the next."""
        return Path(f"{self._root}/{OWN_PREFIX}from-{visit.host.name}{path[len(self._root) :]}")


def _common(holding: _Holding, path: str) -> list[str]:
    origins = entry.origins if (entry := holding.manifest.entries.get(path)) else {}
    return [digest for digest, origin in origins.items() if origin in (SENT, EQUAL)]


def _some(paths: Sequence[str]) -> str:
    return some([excerpt(os.path.relpath(path)) for path in sorted(paths)], 3)
