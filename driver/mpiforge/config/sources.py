"""Which version of each source a target takes, and from where."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from mpiforge.base import files
from mpiforge.config.document import Node
from mpiforge.config.matching import Match, read_match
from mpiforge.config.targets import (
    FACTS,
    Exclusion,
    Target,
    exclusion_reason,
    read_exclusions,
    variant_key,
)
from mpiforge.errors import InputError, suggest

Origin = Literal["upstream", "debian", "local"]

_VERSION = r"[0-9][0-9A-Za-z._+]*"


@dataclass(frozen=True)
class Source:
    name: str
    version: str
    origin: Origin
    # An address, a path in Debian's archive, or a path on this machine.
    location: str
    sha256: str
    exclusions: tuple[Exclusion, ...] = ()
    # Whether it stands in for an upstream release that could not be reached.
    fallback: bool = False
    # Why it cannot be had. Such a source is planned, and never downloaded.
    unavailable_reason: str = ""

    @property
    def public_location(self) -> str:
        """The location without what may be private: a query string or local folders."""
        if self.origin == "local":
            return Path(self.location).name
        return urlsplit(self.location)._replace(query="", fragment="").geturl()

    def variant(self, url: str) -> dict[str, str]:
        """The variant keys through which a recipe takes this source."""
        values = {"version": self.version, "url": url, "sha256": self.sha256}
        return {f"{variant_key(self.name)}_{key}": value for key, value in values.items()}


@dataclass(frozen=True)
class Releases:
    """What sources.yaml says about one source."""

    # The targets that use it at all.
    match: Match
    default: str | None
    upstream: Mapping[str, Source]
    # Files that suit certain targets only, such as wheels. They come before the default.
    by_target: tuple[tuple[Match, Source], ...]
    debian: Source | None


def read_sources(node: Node) -> dict[str, Releases]:
    return {name: _read_releases(name, entry) for name, entry in node.names().items()}


def _read_releases(name: str, node: Node) -> Releases:
    fields = node.fields(optional=("match", "default", "upstream", "by_target", "debian"))
    upstream = {}
    for version, entry in fields["upstream"].entries().items():
        release = entry.fields("url", "sha256", optional=("exclude",))
        release["version"] = replace(entry, value=version)
        upstream[version] = _read_source(name, "upstream", _read_url(release["url"]), release)
    default = node.fields("default", optional=fields)["default"].text() if upstream else None
    if default and default not in upstream:
        raise fields["default"].error(
            f"{name} {default} is not listed under `upstream`", suggest(default, upstream)
        )
    by_target = []
    for entry in fields["by_target"].items():
        pin = entry.fields("match", "version", "url", "sha256", optional=("exclude",))
        source = _read_source(name, "upstream", _read_url(pin["url"]), pin)
        by_target.append((read_match(pin["match"], FACTS), source))
    debian = None
    if fields["debian"].value is not None:
        package = fields["debian"].fields("version", "file", "sha256", optional=("exclude",))
        file = package["file"].text(r"pool/[\w.+~/-]+", "a path that starts with pool/")
        debian = _read_source(name, "debian", file, package)
    return Releases(read_match(fields["match"], FACTS), default, upstream, tuple(by_target), debian)


def _read_url(node: Node) -> str:
    url = node.text()
    # The address is not repeated in these messages, since it may hold a secret.
    if re.match(r"[^/]*//[^/]*@", url):
        raise node.error(
            "the address holds a user name or password",
            "Download the file yourself, and pass --source NAME=FILE.",
        )
    if not re.fullmatch(r"(https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?|file://)/[!-~]+", url, re.A):
        raise node.error(
            "expected the https, http or file address of an archive",
            "Write spaces and other special characters as %20 and so on.",
        )
    return url


def _read_source(name: str, origin: Origin, location: str, fields: Mapping[str, Node]) -> Source:
    return Source(
        name=name,
        version=fields["version"].text(_VERSION, "a version like 1.2.3"),
        origin=origin,
        location=location,
        sha256=fields["sha256"].text(r"[0-9a-fA-F]{64}", "64 hexadecimal digits").lower(),
        exclusions=read_exclusions(fields["exclude"].items()),
    )


def upstream_source(name: str, releases: Releases, target: Target, version: str | None) -> Source:
    pinned = [source for match, source in releases.by_target if match.holds(target.facts)]
    offered = {**releases.upstream, **{source.version: source for source in pinned}}
    if not offered:
        planned = version or target.variant.get(f"{variant_key(name)}_version", "0")
        why = f"No address is pinned for its {name}."
        return Source(name, planned, "upstream", "", "0" * 64, unavailable_reason=why)
    version = version or (pinned[0].version if pinned else str(releases.default))
    if version not in offered:
        raise InputError(
            f"{name} {version} is not a listed upstream release",
            f"Choose from {', '.join(offered)}, or add it in a variant file.",
        )
    return offered[version]


def debian_source(
    releases: Releases, source: Source, target: Target, version: str | None
) -> Source:
    """Return Debian's `source` where it suits, and else upstream's, marked as unavailable."""
    if version not in (None, source.version):
        raise InputError(
            f"Debian has {source.name} {source.version}, not {version}",
            "Pass --sources upstream, or leave out --source-version.",
        )
    if not (reason := exclusion_reason(source.exclusions, target)):
        return source
    why = f"Debian's {source.name} does not suit it, and --sources forbids upstream's. {reason}"
    return replace(upstream_source(source.name, releases, target, None), unavailable_reason=why)


def local_source(name: str, releases: Releases, path: Path, version: str | None) -> Source:
    """Describe the user's own archive or folder, finding its version if none is given."""
    digest = files.tree_digest(path)
    listed = [*releases.upstream.values(), *([releases.debian] if releases.debian else [])]
    same = next((source for source in listed if source.sha256 == digest), None)
    in_name = re.search(r"[-_]v?(\d+(?:\.\d+)+)", path.name)
    version = version or (same.version if same else in_name[1] if in_name else None)
    if not version or not re.fullmatch(_VERSION, version):
        raise InputError(
            f"cannot tell which version of {name} {path} holds",
            f"Add --source-version {name}=VERSION, with a version like 1.2.3.",
        )
    return Source(name, version, "local", str(path.resolve()), digest)


def check_suits(source: Source, target: Target) -> None:
    if reason := exclusion_reason(source.exclusions, target):
        raise InputError(
            f"{source.name} {source.version} ({source.origin}) does not suit {target.id}",
            reason,
            "Choose another target, or another version.",
        )
