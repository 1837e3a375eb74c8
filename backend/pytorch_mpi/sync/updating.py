"""Brings one tree on one host up to date."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pytorch_mpi.agent.files.manifest import FOLDER_DIGEST, NO_STAMP, SENT, UNKNOWN, Entry
from pytorch_mpi.sync import plan, staging, survey
from pytorch_mpi.sync.originals import Original, Originals, bytecode_of
from pytorch_mpi.sync.plan import Plan
from pytorch_mpi.sync.shell import Shell
from pytorch_mpi.sync.staging import SetAside, Stages
from pytorch_mpi.sync.survey import Survey


@dataclass
class Outcome:
    # For the host as it is afterwards.
    plan: Plan
    files: int = 0
    bytes: int = 0
    set_aside: list[SetAside] = field(default_factory=list)
    # Where that lies which interrupted syncs had taken away.
    recovered: list[str] = field(default_factory=list)
    # These changed on the launcher while they were sent.
    unsteady: list[str] = field(default_factory=list)
    # The host has an old copy of these, which git now ignores.
    outdated: list[str] = field(default_factory=list)


class Update:
    """The host must be locked."""

    def __init__(
        self, shell: Shell, host_name: str, originals: Originals, *, overwrite: bool
    ) -> None:
        self._shell, self._originals, self._overwrite = shell, originals, overwrite
        self._tree = originals.tree
        self._wanted = originals.wanted
        self._has_seen_edits = False
        self._stages = Stages(shell, host_name)

    def run(self, rsync: Callable[[], str], progress: Callable[[int], None]) -> Outcome:
        if survey.has_receipt(self._shell, self._originals):
            self._stages.tidy([], {str(self._tree.root)})
            return Outcome(Plan())
        self._manifest = survey.Manifest(self._shell, self._tree)
        seen, planned = self._look()
        outcome = Outcome(planned, recovered=self._stages.tidy(seen.found, seen.mounts))
        if planned.changes_files:
            bytecode = self._stage(planned, rsync, progress)
            if planned.send:
                # That may have taken long, and a job may be running there.
                first = planned
                seen, planned = self._look()
                if planned.send != first.send:
                    bytecode = self._stage(planned, rsync, progress)
            outcome.unsteady = self._allow_for_edits(planned)
            self._manifest.save(_foreseeing(planned, self._wanted))
            staging.drop_bytecode(self._shell, [*planned.send, *planned.take_away], seen.found)
            outcome.set_aside = self._stages.apply(planned, bytecode, seen.found)
            self._stages.clear()
            sent = [self._wanted[path] for path in planned.send]
            outcome.files = sum(each.digest != FOLDER_DIGEST for each in sent) + len(planned.modes)
            outcome.bytes = sum(each.size for each in sent)
            _, outcome.plan = self._look()
        readable = (path for path in outcome.plan.no_longer_sent if os.access(path, os.R_OK))
        outcome.outdated = [
            path
            for path, original in self._originals.read(readable).items()
            if original.digest != outcome.plan.entries[path].digest
        ]
        return outcome

    def _look(self) -> tuple[Survey, Plan]:
        """Survey the host, enter what is there in its manifest, and plan."""
        shell, tree, entries = self._shell, self._tree, self._manifest.entries
        seen = survey.take(shell, tree, self._wanted, entries)
        if not (tree.is_environment or tree.is_named):
            if str(tree.root) not in entries:
                if unknown := survey.of_unknown_origin(shell, tree, seen, entries):
                    entries = entries | unknown
                    seen = survey.take(shell, tree, self._wanted, entries)
            elif unknown_digests := _of_unknown_origin(entries, self._wanted):
                ignored = survey.ignored(tree, unknown_digests)
                entries = {path: entry for path, entry in entries.items() if path not in ignored}
        planned = plan.make(tree, self._wanted, seen.found, entries, overwrite=self._overwrite)
        if not tree.covers(str(tree.root)):
            # Its entry would say that the whole root has been synced.
            planned.entries.pop(str(tree.root), None)
        staging.drop_bytecode(shell, planned.newly_equal, seen.found)
        if self._is_equal(seen, planned):
            stamp = survey.receipt(self._originals, seen)
            planned.entries[str(tree.root)] = planned.entries[str(tree.root)]._replace(stamp=stamp)
        self._manifest.save(planned.entries)
        return seen, planned

    def _is_equal(self, seen: Survey, planned: Plan) -> bool:
        """Whether a sync would have nothing to do, to say or to clear away."""
        return (
            not (planned.changes_files or planned.kept or self._has_seen_edits)
            and planned.entries.keys() == self._wanted.keys()
            and len(seen.mounts) == 1
            and not any(map(self._stages.is_litter, seen.found))
        )

    def _stage(
        self, planned: Plan, rsync: Callable[[], str], progress: Callable[[int], None]
    ) -> list[str]:
        """Return the bytecode that goes along, without which a board's first import is slow."""
        bytecode = bytecode_of(planned.send) if self._tree.is_environment else []
        sizes, seen = dict.fromkeys(bytecode, 0), set()
        for path in planned.send:
            # Hard links have one stamp, and take the room once.
            original = self._wanted[path]
            sizes[path] = 0 if original.stamp in seen else original.size
            seen.add(original.stamp)
        self._stages.fill(sizes, rsync, progress)
        return bytecode

    def _allow_for_edits(self, planned: Plan) -> list[str]:
        """The manifest must name the bytes that have arrived, and not those that were expected."""
        changed = self._originals.have_changed(planned.send)
        self._has_seen_edits = bool(changed)
        arrived = self._stages.read(changed)
        self._wanted = wanted = dict(self._wanted)
        for path in changed:
            if there := arrived.get(path):
                wanted[path] = wanted[path]._replace(digest=there.digest, mode=there.mode)
            else:
                del wanted[path]
                planned.send.remove(path)
                if planned.take_away.get(path) == "replaced":
                    planned.take_away[path] = "removed"
        return sorted(changed)


def _of_unknown_origin(
    entries: Mapping[str, Entry], wanted: Mapping[str, Original]
) -> dict[str, str]:
    return {
        path: entry.digest
        for path, entry in entries.items()
        if path not in wanted and UNKNOWN in entry.origins.values()
    }


def _foreseeing(planned: Plan, wanted: Mapping[str, Original]) -> dict[str, Entry]:
    """Return the manifest in which each file may be its old version or its new one."""
    entries = dict(planned.entries)
    for path in planned.send:
        digest = wanted[path].digest
        old = entries.get(path, Entry(NO_STAMP, digest, {}))
        present = {known: origin for known, origin in old.origins.items() if known == old.digest}
        entries[path] = old._replace(origins={digest: SENT} | present)
    return entries
