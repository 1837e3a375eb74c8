"""Sends a channel's packages to a folder, a bucket or a hosted service.

Each package follows its record and its dependencies, and the indexes come last. So wherever a
publish stops, the indexes list only packages that can be installed.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mpiforge import progress, remote
from mpiforge.channel import instructions, mirror, repodata
from mpiforge.channel.instructions import InstallInstructions
from mpiforge.channel.local import MIRROR_SUFFIX, Channel
from mpiforge.channel.records import Record, parse_record
from mpiforge.config import Config
from mpiforge.errors import InputError
from mpiforge.machine.selection import select_targets
from mpiforge.planning.packages import EVERY
from mpiforge.planning.queries import built_records
from mpiforge.planning.resolve import resolve
from mpiforge.publishing import artifacts, page
from mpiforge.publishing.artifacts import Artifact
from mpiforge.publishing.services import Service
from mpiforge.remote.address import Address
from mpiforge.remote.store import Store, update
from mpiforge.settings import Settings


@dataclass(frozen=True)
class Outcome:
    # For each file, whether it was sent, or in a dry run would be.
    sent: dict[str, bool]
    targets: list[InstallInstructions]

    def to_json(self) -> list[dict[str, str]]:
        return [{"file": f, "action": "upload" if s else "keep"} for f, s in self.sent.items()]


def publish(
    settings: Settings,
    config: Config,
    destination: Address,
    *,
    min_level: str,
    dry_run: bool,
    url: Address | None,
    may_be_public: bool,
) -> Outcome:
    """`url` is where users reach the channel, if that is not the destination."""
    channel = Channel(settings.channel)
    if settings.targets:
        targets = select_targets(settings, config)
        records = built_records(resolve(settings, config, targets, [EVERY]))
    elif not (records := list(channel.contents().records)):
        raise InputError(
            f"{channel.root} holds no packages", "Run `mpiforge build` first, or pass --channel."
        )
    _check_levels(records, min_level)
    ours = artifacts.ours(channel, records)
    if destination.service:
        service = Service(destination, settings.cache, may_be_public=may_be_public)
        copies = artifacts.mirrored(mirror.hidden(records), settings, config)
        sent = service.send([*copies, *ours], dry_run=dry_run)
        channels = [str(url or service.channel), *config.channels]
        return Outcome(sent, instructions.for_targets(records, channels, known=config.targets))
    store = remote.open_store(destination)
    publication = _Publication(settings, config, store, url, dry_run)
    publication.run(ours)
    return Outcome(publication.sent, publication.describe(records))


def _check_levels(records: Sequence[Record], min_level: str) -> None:
    if low := [record for record in records if not record.has_reached(min_level)]:
        raise InputError(
            f"not every package has reached the level `{min_level}`",
            *(f"{record.name} is only `{record.level}`" for record in low),
            "Run `mpiforge test` on a machine that can test it, choose others with --target, "
            "or lower --min-level.",
        )


@dataclass
class _Publication:
    settings: Settings
    config: Config
    store: Store
    url: Address | None
    dry_run: bool
    sent: dict[str, bool] = field(default_factory=dict)
    # Those of the packages that the destination lists at the end.
    records: list[Record] = field(default_factory=list)
    # The names of published files that differ from their index entries.
    damaged: set[str] = field(default_factory=set)

    def describe(self, records: Sequence[Record]) -> list[InstallInstructions]:
        return instructions.for_targets(
            records,
            [str(self.url or self.store.address), *self.config.channels],
            [] if self.url else self.store.pixi_setup(),
            others=self.records,
            known=self.config.targets,
        )

    def run(self, ours: Sequence[Artifact]) -> None:
        with progress.step(f"compare with {self.store.address}"):
            names = self.store.names()
            theirs = {record.name: record for record in self.store.records(names)}
            own = [artifact.record for artifact in ours if artifact.record]
            together = [*own, *(record for name, record in theirs.items() if name in names)]
            listed = self.store.entries({record.subdir for record in together})
            there = names & listed.keys()
            copies = {name for name in there if name + MIRROR_SUFFIX in names}
            self._find_damaged({n: listed[n] for n in there & {*copies, *(a.name for a in ours)}})
            there -= self.damaged
            hidden = [h for h in mirror.hidden(together) if not any(map(h.is_named, there))]
            sending = [
                *artifacts.mirrored(hidden, self.settings, self.config),
                *(a for a in ours if not (a.name in there and _stands_in(theirs.get(a.name), a))),
            ]
            # Every refusal comes before the first write.
            for artifact in sending:
                if not artifact.is_metapackage:
                    self._check_file(artifact, names, listed.get(artifact.name, {}))
                self.sent[artifact.note_name] = artifact.note_name not in names or (
                    artifact.name in theirs and self._improves(artifact, theirs[artifact.name])
                )
                self.sent[artifact.name] = artifact.name not in names - self.damaged
        if not self.dry_run:
            sending = [self._send(a, is_listed=a.name in there) for a in sending]
        self._index(sending, names)
        self._page(own)
        self._warn_if_hidden(own, together)

    def _find_damaged(self, entries: Mapping[str, repodata.Entry]) -> None:
        cache = self.settings.cache
        for name, entry in sorted(entries.items()):
            if entry.get("sha256") and not self.store.is_intact(name, entry, cache):
                progress.warn(f"{self.store.address}/{name} is damaged")
                self.damaged.add(name)

    def _check_file(self, artifact: Artifact, names: set[str], entry: repodata.Entry) -> None:
        digest = entry.get("sha256")
        if artifact.name in names and not digest:
            digest = self.store.sha256(artifact.name, self.settings.cache)
        if digest not in (None, artifact.sha256):
            raise artifact.conflict(self.store.address)

    def _improves(self, artifact: Artifact, theirs: Record) -> bool:
        """A published record changes only to a higher level."""
        if _stands_in(theirs, artifact):
            return False
        if not artifact.record or theirs.sha256 != artifact.sha256:
            raise artifact.conflict(self.store.address)
        return not theirs.has_reached(artifact.record.level)

    def _send(self, artifact: Artifact, *, is_listed: bool) -> Artifact:
        """Return the artifact as the destination holds it."""

        def note(old: bytes | None) -> bytes | None:
            if old is None:
                return artifact.note
            where = f"{self.store.address}/{artifact.note_name}"
            is_better = artifact.record and self._improves(artifact, parse_record(old, where))
            return artifact.note if is_better else None

        # The record claims the name, so of two publishers with other content one stops here.
        if self.sent[artifact.note_name]:
            self.sent[artifact.note_name] = update(self.store, artifact.note_name, note)
        name, is_taken = artifact.name, False
        if self.sent[name]:
            with progress.step(f"upload {name}") as show:
                overwrite = name in self.damaged
                self.sent[name] = self.store.upload(name, artifact.path, show, overwrite=overwrite)
            is_taken = not self.sent[name]
        if artifact.is_metapackage and not is_listed:
            return self._adopt(artifact)
        cache = self.settings.cache
        if is_taken and self.store.sha256(artifact.name, cache) != artifact.sha256:
            raise artifact.conflict(self.store.address)
        return artifact

    def _adopt(self, artifact: Artifact) -> Artifact:
        """Whoever's build of a metapackage arrived first, its record and entry must describe it."""
        with tempfile.TemporaryDirectory(prefix="mpiforge-") as scratch:
            copy = Path(scratch, artifact.file)
            if not self.store.download(artifact.name, copy):
                raise artifact.conflict(self.store.address)
            held = artifact.with_content(copy)

        def correct(old: bytes | None) -> bytes | None:
            where = f"{self.store.address}/{held.note_name}"
            return None if old and parse_record(old, where).sha256 == held.sha256 else held.note

        self.sent[held.note_name] |= update(self.store, held.note_name, correct)
        return held

    def _index(self, sending: Sequence[Artifact], names: set[str]) -> None:
        # Clients refuse a channel without noarch. Its packages wait for those that they may need.
        self._add_entries("noarch", {}, names)
        for subdir in sorted({a.subdir for a in sending}, key=lambda s: (s == "noarch", s)):
            entries = {a.file: a.entry for a in sending if a.subdir == subdir}
            self._add_entries(subdir, entries, names)

    def _add_entries(
        self, subdir: str, entries: dict[str, repodata.Entry], names: set[str]
    ) -> None:
        name = repodata.name_in(subdir)
        self.sent.setdefault(name, False)

        def merge(old: bytes | None) -> bytes | None:
            index = repodata.parse(old, subdir, f"{self.store.address}/{name}")
            listed = repodata.entries(index)
            # A damaged metapackage may have been another machine's build.
            for file in listed.keys() & entries.keys():
                is_other = listed[file].get("sha256") != entries[file]["sha256"]
                if is_other and f"{subdir}/{file}" in self.damaged:
                    del listed[file]
            if old is not None and entries.keys() <= listed.keys():
                return None
            self.sent[name] = True
            if self.dry_run:
                return None
            for stale in names & {f"{subdir}/{derived}" for derived in repodata.DERIVED}:
                self.store.delete(stale)
            return repodata.to_text(repodata.with_entries(index, entries | listed)).encode()

        update(self.store, name, merge)

    def _page(self, own: Sequence[Record]) -> None:
        self.sent[page.NAME] = False

        # The records are read after the page, so that its last writer has seen them all.
        def rewrite(old: bytes | None) -> bytes | None:
            found = self.store.records(self.store.names())
            listed = self.store.entries({record.subdir for record in found})
            records = {record.name: record for record in found if record.name in listed}
            for record in own if self.dry_run else ():
                if record.name not in records or self.sent.get(record.record_name):
                    records[record.name] = record
            self.records = list(records.values())
            if old is not None and not page.is_ours(old):
                progress.warn(f"{page.NAME} is someone else's page, and stays")
                return None
            new = page.render(self.describe(self.records))
            self.sent[page.NAME] = new != old
            return None if self.dry_run or new == old else new

        update(self.store, page.NAME, rewrite)

    def _warn_if_hidden(self, own: Sequence[Record], together: Sequence[Record]) -> None:
        for record in own:
            if record.metapackage or any(other.outranks(record) for other in own):
                continue
            if later := next((other for other in together if other.outranks(record)), None):
                progress.warn(
                    f"conda prefers the published {later.stem} to {record.stem}. To take its "
                    f"place, build with --refresh --reuse {self.store.address}"
                )


def _stands_in(theirs: Record | None, artifact: Artifact) -> bool:
    """A metapackage is empty, so another machine's build of the same one is as good."""
    ours = artifact.record
    return bool(
        theirs
        and ours
        and ours.metapackage
        and theirs.fingerprint == ours.fingerprint
        and theirs.sha256 != ours.sha256
    )
