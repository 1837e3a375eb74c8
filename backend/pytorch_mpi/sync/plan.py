"""Decides what happens to each file on a host. It changes nothing."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pytorch_mpi.agent.files.manifest import (
    BYTECODE,
    EQUAL,
    FOLDER_DIGEST,
    NO_STAMP,
    SENT,
    UNKNOWN,
    Entry,
)
from pytorch_mpi.sync.files import Tree, parent_of, parents_within
from pytorch_mpi.sync.originals import Original
from pytorch_mpi.sync.survey import Seen

# What becomes of a file that leaves its place. Only bytes that sync has sent are ever deleted:
# at once if they are replaced, and after a week if they are removed. All else is preserved.
Fate = Literal["replaced", "removed", "preserved"]


@dataclass
class Plan:
    # The manifest for the host as it is now.
    entries: dict[str, Entry] = field(default_factory=dict)
    # Files, links and folders.
    send: set[str] = field(default_factory=set)
    take_away: dict[str, Fate] = field(default_factory=dict)
    # Folders that are empty once those have gone, the deepest first.
    emptied: list[str] = field(default_factory=list)
    modes: dict[str, int] = field(default_factory=dict)
    # Equal to the launcher's, which the manifest did not know yet.
    newly_equal: list[str] = field(default_factory=list)
    # The host's own, where the launcher has another of that name.
    kept: list[str] = field(default_factory=list)
    # The launcher has none of that name, and they may be old copies.
    left_over: list[str] = field(default_factory=list)
    # Folders that the launcher no longer has, which hold the host's own files.
    not_emptied: list[str] = field(default_factory=list)
    # As sync left them, while the launcher has them and does not send them.
    no_longer_sent: list[str] = field(default_factory=list)

    @property
    def changes_files(self) -> bool:
        return bool(self.send or self.take_away or self.emptied or self.modes)


def make(
    tree: Tree,
    wanted: Mapping[str, Original],
    found: Mapping[str, Seen],
    entries: Mapping[str, Entry],
    *,
    overwrite: bool,
) -> Plan:
    planner = _Planner(tree, found, entries, overwrite)
    for path in sorted(found.keys() - wanted.keys(), reverse=True):
        planner.consider_extra(path)
    for path in sorted(wanted):
        planner.consider_wanted(path, wanted[path])
    return planner.finish()


class _Planner:
    def __init__(
        self, tree: Tree, found: Mapping[str, Seen], entries: Mapping[str, Entry], overwrite: bool
    ) -> None:
        self._tree, self._found, self._entries, self._overwrite = tree, found, entries, overwrite
        self._plan = Plan()
        # By folder, what stays in it that the launcher does not send.
        self._staying: defaultdict[str, list[str]] = defaultdict(list)
        # Folders that cannot be made, since something of the host's has their place.
        self._blocked: set[str] = set()

    def consider_extra(self, path: str) -> None:
        """Children come before their folders."""
        if not self._goes(path) and not path.endswith(f"/{BYTECODE}"):
            self._staying[parent_of(path)].append(path)

    def consider_wanted(self, path: str, original: Original) -> None:
        """Folders come before their children."""
        plan, there = self._plan, self._found.get(path)
        if self._blocked and parent_of(path) in self._blocked:
            self._blocked.add(path)
            return
        if there is None:
            plan.send.add(path)
            return
        origin = self._enter(path)
        if there.digest == original.digest:
            if origin not in (SENT, EQUAL):
                plan.entries[path] = Entry(there.stamp, there.digest, {there.digest: EQUAL})
                plan.newly_equal.append(path)
            if there.mode != original.mode and there.stamp != NO_STAMP:
                plan.modes[path] = original.mode
            return
        if there.digest == FOLDER_DIGEST and origin and path not in self._staying:
            plan.emptied.append(path)
        elif there.digest != FOLDER_DIGEST and origin in (SENT, EQUAL):
            plan.take_away[path] = "replaced" if origin == SENT else "preserved"
        elif self._overwrite or self._tree.is_of_packages(path):
            plan.take_away[path] = "preserved"
        else:
            plan.kept.append(path)
            self._blocked.add(path)
            return
        plan.send.add(path)

    def finish(self) -> Plan:
        plan, root = self._plan, str(self._tree.root)
        whole = {path for path in plan.take_away if self._found[path].digest == FOLDER_DIGEST}

        def goes_along(path: str) -> bool:
            return bool(whole) and not whole.isdisjoint(parents_within(path, root))

        plan.take_away = {p: fate for p, fate in plan.take_away.items() if not goes_along(p)}
        plan.emptied = sorted((path for path in plan.emptied if not goes_along(path)), reverse=True)
        return plan

    def _goes(self, path: str) -> bool:
        plan, tree, entry = self._plan, self._tree, self._entries.get(path)
        is_listed = bool(entry and entry.origins)
        origin = self._enter(path) if is_listed else None
        if is_listed and not plan.entries[path].origins:
            is_listed = False
            del plan.entries[path]
        if not tree.covers(path) or not (is_listed or tree.is_of_packages(path)):
            return False
        is_folder = self._found[path].digest == FOLDER_DIGEST
        if tree.has(path):
            if origin in (SENT, EQUAL) and not is_folder:
                plan.no_longer_sent.append(path)
            return False
        if is_folder and origin:
            if path in self._staying or (origin == UNKNOWN and not self._overwrite):
                # A left-over file in it is named by itself.
                if origin != UNKNOWN and not any(
                    p in plan.entries for p in self._staying.get(path, ())
                ):
                    plan.not_emptied.append(path)
                return False
            plan.emptied.append(path)
        elif origin == SENT:
            plan.take_away[path] = "removed"
        elif origin == EQUAL or self._overwrite or tree.is_of_packages(path):
            plan.take_away[path] = "preserved"
        else:
            plan.left_over.append(path)
            return False
        return True

    def _enter(self, path: str) -> str | None:
        """Put it in the new manifest, and return the origin of the version that is there."""
        there, entry = self._found[path], self._entries.get(path)
        origins = entry.origins if entry else {}
        if (origin := origins.get(there.digest)) is None:
            # If it was of unknown origin, the host has now written it for certain.
            origins = {digest: each for digest, each in origins.items() if each != UNKNOWN}
        elif len(origins) > 1:
            origins = {there.digest: origin}
        self._plan.entries[path] = Entry(there.stamp, there.digest, origins)
        return origin
