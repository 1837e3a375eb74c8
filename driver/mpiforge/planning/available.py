"""The builds that a plan can count on: the channel's own, and those that --reuse offers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mpiforge import progress, remote
from mpiforge.channel import Record
from mpiforge.channel.local import Channel, Contents
from mpiforge.planning.packages import Package
from mpiforge.remote.address import parse_address
from mpiforge.remote.store import ReadableChannel
from mpiforge.settings import Settings


@dataclass(frozen=True)
class Available:
    local: Contents
    # The local and the published ones, oldest first.
    records: Sequence[Record]
    last_numbers: Mapping[str, int]
    # For each package that only a published channel has, that channel.
    published: Mapping[str, ReadableChannel] = field(default_factory=dict)
    # A later published build does not hide an earlier one in the local channel, which never gets
    # it. So it is no reason to build, unless the aim is to supersede it there.
    supersede: bool = False

    def histories(self) -> dict[str, list[Record]]:
        """Return each package's records, in new lists."""
        found = defaultdict(list)
        for record in self.records:
            found[record.package].append(record)
        return found

    def reusable(self, draft: Record, history: Sequence[Record]) -> Record | None:
        key = (draft.fingerprint, draft.built_against)
        same = (r for r in reversed(history) if (r.fingerprint, r.built_against) == key)
        if not (found := next(same, None)):
            return None
        # conda takes the highest build number, so an undone edit needs a new one.
        rivals = (r for r in history if self.supersede or r.name not in self.published)
        in_use = replace(found, target=draft.target)
        return None if any(rival.outranks(in_use) for rival in rivals) else found

    def lacking(self, packages: Sequence[Package]) -> Iterator[Package]:
        histories = self.histories()
        held: dict[tuple[str, str], str] = {}
        for package in packages:
            draft = package.draft
            against = {n: held.get((draft.target, n), "") for n in draft.inputs.dependencies}
            history = histories[draft.package]
            if found := self.reusable(replace(draft, built_against=against), history):
                held[draft.target, draft.package] = found.stem
            else:
                yield package


def read_available(settings: Settings, subdirs: Collection[str]) -> Available:
    local = Channel(settings.channel).contents()
    records = {record.name: record for record in local.records}
    numbers = list(local.last_numbers.items())
    published = {}
    for address in [parse_address(text) for text in settings.reuse]:
        channel = remote.open_channel(address, subdirs)
        names = channel.names()
        if not (theirs := channel.records(names)):
            progress.warn(f"{address} holds no records, so nothing is reused from it")
        for record in theirs:
            # A record without a file still reserves its number. The first channel with one wins.
            numbers.append((record.package, record.build_number))
            if record.name in names and record.name not in records:
                records[record.name], published[record.name] = record, channel
    oldest_first = sorted(records.values(), key=lambda record: record.build_number)
    return Available(local, oldest_first, dict(sorted(numbers)), published, settings.refresh)
