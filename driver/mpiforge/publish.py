"""Sends a channel's packages to a folder, a bucket or a hosted service.

Each package follows its record and its dependencies, and the indexes come last. So wherever a
publish stops, the indexes list only packages that can be installed.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mpiforge import build, hosted, indexes, instructions, page, parcels, published, stores
from mpiforge.channel import MIRROR_SUFFIX
from mpiforge.errors import InputError
from mpiforge.instructions import Offer
from mpiforge.parcels import Parcel
from mpiforge.project import Project
from mpiforge.records import LEVELS, Record, parse_record
from mpiforge.stores.address import Address
from mpiforge.stores.base import Store, sha256_of, update


@dataclass(frozen=True)
class Outcome:
    # For each file, whether it was sent, or in a dry run would be.
    sent: dict[str, bool]
    offers: list[Offer]

    def to_json(self) -> list[dict[str, str]]:
        return [{"file": f, "action": "upload" if s else "keep"} for f, s in self.sent.items()]


def publish(
    project: Project,
    destination: Address,
    *,
    min_level: str,
    dry_run: bool,
    url: Address | None,
    may_be_public: bool,
) -> Outcome:
    """`url` is where users reach the channel, if that is not the destination."""
    records = _chosen(project, min_level)
    ours = parcels.ours(project, records)
    if destination.service:
        service = hosted.Service(project, destination, may_be_public=may_be_public)
        sent = service.send([*parcels.mirrored(project, records, ()), *ours], dry_run=dry_run)
        channels = [str(url or service.channel), *project.variants.channels]
        return Outcome(sent, instructions.offers(records, channels, known=project.variants.targets))
    store = stores.open_store(destination, lambda: project.progress.note("waiting for a writer"))
    publication = _Publication(project, store, url, dry_run)
    publication.run(ours)
    return Outcome(publication.sent, publication.offers(records))


def _chosen(project: Project, min_level: str) -> list[Record]:
    """Return the records of the targets asked for, or else all of the channel's."""
    if project.settings.targets:
        records = build.built_records(project, project.targets())
    elif not (records := list(project.channel.contents().records)):
        raise InputError(
            f"{project.channel.root} holds no packages",
            "Run `mpiforge build` first, or pass --channel.",
        )
    if low := [r for r in records if LEVELS.index(r.level) < LEVELS.index(min_level)]:
        raise InputError(
            f"not every package has reached the level `{min_level}`",
            *(f"{record.name} is only `{record.level}`" for record in low),
            "Run `mpiforge test` on a machine that can test it, choose others with --target, "
            "or lower --min-level.",
        )
    return records


@dataclass
class _Publication:
    project: Project
    store: Store
    url: Address | None
    dry_run: bool
    sent: dict[str, bool] = field(default_factory=dict)
    # Those of the packages that the destination lists at the end.
    records: list[Record] = field(default_factory=list)
    # The names of published files that differ from their index entries.
    damaged: set[str] = field(default_factory=set)

    def offers(self, records: Sequence[Record]) -> list[Offer]:
        return instructions.offers(
            records,
            [str(self.url or self.store.address), *self.project.variants.channels],
            [] if self.url else self.store.pixi_setup(),
            others=self.records,
            known=self.project.variants.targets,
        )

    def run(self, ours: Sequence[Parcel]) -> None:
        with self.project.progress.step(f"compare with {self.store.address}"):
            names = self.store.names()
            theirs = {record.name: record for record in published.read_records(self.store, names)}
            own = [parcel.record for parcel in ours if parcel.record]
            together = [*own, *(record for name, record in theirs.items() if name in names)]
            listed = published.read_entries(self.store, {record.subdir for record in together})
            there = names & listed.keys()
            copies = {name for name in there if name + MIRROR_SUFFIX in names}
            self._find_damaged({n: listed[n] for n in there & {*copies, *(p.name for p in ours)}})
            there -= self.damaged
            sending = [
                *parcels.mirrored(self.project, together, there),
                *(p for p in ours if not (p.name in there and _stands_in(theirs.get(p.name), p))),
            ]
            # Every refusal comes before the first write.
            for parcel in sending:
                if not parcel.is_selector:
                    self._check_file(parcel, parcel.name in names, listed.get(parcel.name, {}))
                self.sent[parcel.note_name] = parcel.note_name not in names or (
                    parcel.name in theirs and self._improves(parcel, theirs[parcel.name])
                )
                self.sent[parcel.name] = parcel.name not in names - self.damaged
        if not self.dry_run:
            sending = [self._send(parcel, is_listed=parcel.name in there) for parcel in sending]
        self._index(sending, names)
        self._page(own)
        self._warn_if_hidden(own, together)

    def _find_damaged(self, entries: Mapping[str, indexes.Entry]) -> None:
        cache = self.project.settings.cache
        for name, entry in sorted(entries.items()):
            if entry.get("sha256") and not self.store.is_intact(name, entry, cache):
                self.project.progress.warn(f"{self.store.address}/{name} is damaged")
                self.damaged.add(name)

    def _check_file(self, parcel: Parcel, exists: bool, entry: indexes.Entry) -> None:
        digest = entry.get("sha256")
        if exists and not digest:
            digest = sha256_of(self.store, parcel.name, self.project.settings.cache)
        if digest not in (None, parcel.sha256):
            raise parcel.conflict(self.store.address)

    def _improves(self, parcel: Parcel, theirs: Record) -> bool:
        """A published record changes only to a higher level."""
        if _stands_in(theirs, parcel):
            return False
        if not parcel.record or theirs.sha256 != parcel.sha256:
            raise parcel.conflict(self.store.address)
        return LEVELS.index(parcel.record.level) > LEVELS.index(theirs.level)

    def _send(self, parcel: Parcel, *, is_listed: bool) -> Parcel:
        """Return the parcel as the destination holds it."""

        def note(old: bytes | None) -> bytes | None:
            if old is None:
                return parcel.note
            where = f"{self.store.address}/{parcel.note_name}"
            is_better = parcel.record and self._improves(parcel, parse_record(old, where))
            return parcel.note if is_better else None

        # The record claims the name, so of two publishers with other content one stops here.
        if self.sent[parcel.note_name]:
            self.sent[parcel.note_name] = update(self.store, parcel.note_name, note)
        is_taken = False
        if self.sent[parcel.name]:
            self.sent[parcel.name] = self._upload(parcel)
            is_taken = not self.sent[parcel.name]
        if parcel.is_selector and not is_listed:
            return self._adopt(parcel)
        cache = self.project.settings.cache
        if is_taken and sha256_of(self.store, parcel.name, cache) != parcel.sha256:
            raise parcel.conflict(self.store.address)
        return parcel

    def _upload(self, parcel: Parcel) -> bool:
        with self.project.progress.step(f"upload {parcel.name}") as show:
            if parcel.name not in self.damaged:
                return self.store.create(parcel.name, parcel.path, show)
            self.store.restore(parcel.name, parcel.path, show)
            return True

    def _adopt(self, parcel: Parcel) -> Parcel:
        """Whoever's build of a selector arrived first, its record and entry must describe it."""
        with tempfile.TemporaryDirectory(prefix="mpiforge-") as scratch:
            copy = Path(scratch, parcel.file)
            if not self.store.download(parcel.name, copy, lambda line: None):
                raise parcel.conflict(self.store.address)
            held = parcel.with_content(copy)

        def correct(old: bytes | None) -> bytes | None:
            where = f"{self.store.address}/{held.note_name}"
            return None if old and parse_record(old, where).sha256 == held.sha256 else held.note

        self.sent[held.note_name] |= update(self.store, held.note_name, correct)
        return held

    def _index(self, sending: Sequence[Parcel], names: set[str]) -> None:
        # Clients refuse a channel without noarch. Its packages wait for those that they may need.
        self._add_entries("noarch", {}, names)
        for subdir in sorted({p.subdir for p in sending}, key=lambda s: (s == "noarch", s)):
            entries = {p.file: p.entry for p in sending if p.subdir == subdir}
            self._add_entries(subdir, entries, names)

    def _add_entries(self, subdir: str, entries: dict[str, indexes.Entry], names: set[str]) -> None:
        name = indexes.name_in(subdir)
        self.sent.setdefault(name, False)

        def merge(old: bytes | None) -> bytes | None:
            index = indexes.parse(old, subdir, f"{self.store.address}/{name}")
            listed = indexes.entries(index)
            # A damaged selector may have been another machine's build.
            for file in listed.keys() & entries.keys():
                is_other = listed[file].get("sha256") != entries[file]["sha256"]
                if is_other and f"{subdir}/{file}" in self.damaged:
                    del listed[file]
            if old is not None and entries.keys() <= listed.keys():
                return None
            self.sent[name] = True
            if self.dry_run:
                return None
            for stale in names & {f"{subdir}/{derived}" for derived in indexes.DERIVED}:
                self.store.delete(stale)
            return indexes.to_text(indexes.with_entries(index, entries | listed)).encode()

        update(self.store, name, merge)

    def _page(self, own: Sequence[Record]) -> None:
        self.sent[page.NAME] = False

        # The records are read after the page, so that its last writer has seen them all.
        def rewrite(old: bytes | None) -> bytes | None:
            found = published.read_records(self.store, self.store.names())
            listed = published.read_entries(self.store, {record.subdir for record in found})
            records = {record.name: record for record in found if record.name in listed}
            for record in own if self.dry_run else ():
                if record.name not in records or self.sent.get(published.record_name(record)):
                    records[record.name] = record
            self.records = list(records.values())
            if old is not None and not page.is_ours(old):
                self.project.progress.warn(f"{page.NAME} is someone else's page, and stays")
                return None
            new = page.render(self.offers(self.records))
            self.sent[page.NAME] = new != old
            return None if self.dry_run or new == old else new

        update(self.store, page.NAME, rewrite)

    def _warn_if_hidden(self, own: Sequence[Record], together: Sequence[Record]) -> None:
        for record in own:
            if record.selector or any(other.outranks(record) for other in own):
                continue
            if later := next((other for other in together if other.outranks(record)), None):
                self.project.progress.warn(
                    f"conda prefers the published {later.stem} to {record.stem}. To take its "
                    f"place, build with --refresh --reuse {self.store.address}"
                )


def _stands_in(theirs: Record | None, parcel: Parcel) -> bool:
    """A selector is empty, so another machine's build of the same one is as good."""
    ours = parcel.record
    return bool(
        theirs
        and ours
        and ours.selector
        and theirs.fingerprint == ours.fingerprint
        and theirs.sha256 != ours.sha256
    )
