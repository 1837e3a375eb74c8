"""What went into each package of a channel, and how far it was checked."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from mpiforge.errors import InputError

FORMAT = 1
RECORD_SUFFIX = ".record.json"
LEVELS = ("rendered", "built", "emulated", "tested", "gpu-tested")


@dataclass(frozen=True)
class Inputs:
    """All that decides a package's content."""

    platform: str
    recipe: str
    sources: list[str]
    variant: dict[str, str]
    # For each linked package of another channel: the `spec` asked for and the `build` taken.
    links: dict[str, dict[str, str]]
    # The fingerprints of our packages that it needs.
    dependencies: dict[str, str]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Record:
    package: str
    version: str
    build: str
    build_number: int
    subdir: str
    target: str
    fingerprint: str
    inputs: Inputs
    # The exact builds of our packages that it was built against.
    built_against: dict[str, str]
    # The variant keys that it or any of those packages uses. Equal ones mark rival builds.
    configuration: dict[str, str]
    sources: list[dict[str, Any]]
    # It has no files, so any machine's build of it will do. Its stored name is `selector`.
    metapackage: bool = False
    level: str = "rendered"
    sha256: str = ""
    builder: str = ""
    # The version that built it. Records before 0.2.0 lack it.
    mpiforge: str = ""
    built_at: str = ""
    # From the package, when it is published.
    summary: str = ""
    optional: bool = False
    fingerprint_version: int = 1

    @property
    def stem(self) -> str:
        return f"{self.package}-{self.version}-{self.build}"

    @property
    def file(self) -> str:
        return f"{self.stem}.conda"

    @property
    def name(self) -> str:
        """The file's path in a channel."""
        return f"{self.subdir}/{self.file}"

    @property
    def record_name(self) -> str:
        return f"{self.subdir}/{self.stem}{RECORD_SUFFIX}"

    @property
    def exact_spec(self) -> str:
        return f"{self.package}={self.version}={self.build}"

    @property
    def keeps_build_string(self) -> bool:
        """Whether the recipe's own build string stands, so that the version counts the builds."""
        return not self.build.endswith(f"h{self.fingerprint[:10]}_{self.build_number}")

    def has_reached(self, level: str) -> bool:
        return LEVELS.index(self.level) >= LEVELS.index(level)

    def outranks(self, other: "Record") -> bool:
        """Whether this is a later build for the same use, which conda would prefer."""
        return (
            (self.package, self.subdir) == (other.package, other.subdir)
            and (self.version == other.version or self.keeps_build_string)
            and (self.target == other.target or self.configuration == other.configuration)
            and self.build_number > other.build_number
        )

    def to_json(self) -> dict[str, Any]:
        stored = {"format": FORMAT, "file": self.file, **asdict(self)}
        return {"selector" if key == "metapackage" else key: v for key, v in stored.items()}

    def to_text(self) -> str:
        return json.dumps(self.to_json(), indent=2) + "\n"


def listed(records: Iterable[Record]) -> list[Record]:
    """Leave out metapackages, which like the index only describe the channel."""
    return [record for record in records if not record.metapackage]


def lowest_level(records: Iterable[Record]) -> str:
    return min((record.level for record in listed(records)), key=LEVELS.index, default=LEVELS[0])


def parse_record(text: bytes, where: str) -> Record:
    """Check every field, since a published record is other people's input."""
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise InputError(
                f"{where} has format {data['format']}, and this mpiforge reads up to {FORMAT}",
                "Upgrade mpiforge, or pass another --channel.",
            )
        record = msgspec.convert(data | {"metapackage": data.get("selector", False)}, Record)
        needed = [source[key] for source in record.sources for key in ("name", "sha256")]
        needed += [link[key] for link in record.inputs.links.values() for key in ("spec", "build")]
        if record.level not in LEVELS or not all(isinstance(value, str) for value in needed):
            raise ValueError
    except (msgspec.ValidationError, ValueError, LookupError, TypeError):
        raise InputError(
            f"the record {where} is damaged", "Restore it, or delete it to build the package again."
        ) from None
    return record
