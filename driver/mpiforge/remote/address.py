"""Reads the address of a published channel."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from mpiforge.errors import InputError, suggest

SERVICES = ("artifactory", "quetz", "prefix", "anaconda")
_SCHEMES = ("file", "s3", "http", "https", *SERVICES, *(f"{name}+http" for name in SERVICES))
_HOST = r"([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?"


@dataclass(frozen=True)
class Address:
    scheme: str
    # A server with its port, or a bucket.
    host: str
    path: str

    @property
    def service(self) -> str | None:
        name = self.scheme.removesuffix("+http")
        return name if name in SERVICES else None

    @property
    def folder(self) -> Path:
        return Path(self.path)

    def __str__(self) -> str:
        if self.scheme == "file":
            return self.path
        return f"{self.scheme}://{self.host}/{self.path}".rstrip("/")


def parse_address(text: str) -> Address:
    """No message repeats the text, since it may hold a secret."""
    scheme, separator, rest = text.partition("://")
    if not separator:
        if not text.strip() or "\0" in text or ":" in text.partition("/")[0]:
            raise InputError(
                "expected a folder, or an address such as s3://BUCKET/PATH",
                "Start a folder whose name holds a colon with ./",
            )
        return _folder(text)
    scheme = scheme.strip().lower()
    if scheme not in _SCHEMES:
        raise InputError("the address is of an unknown kind", suggest(scheme, _SCHEMES))
    if scheme == "file":
        if not rest.startswith("/") or "\0" in unquote(rest):
            raise InputError("expected file:///FOLDER", "Or pass the folder's plain path.")
        return _folder(unquote(rest))
    host, _, path = rest.strip().partition("/")
    if re.search(r"[@?#]", rest) or (scheme != "s3" and re.search(r"/t/[^/]+/", rest)):
        raise InputError(
            "the address holds a password or token, which would reach logs and the channel's page",
            "Remove it. Credentials come from AWS's or rattler-build's variables and files.",
        )
    parts = [part for part in path.split("/") if part]
    is_plain = all(part.isprintable() and part.strip(".") for part in parts)
    if not re.fullmatch(_HOST, host, re.ASCII) or not is_plain:
        raise InputError(
            f"expected {scheme}://{'BUCKET' if scheme == 's3' else 'HOST'}/PATH",
            "Check the address.",
        )
    return Address(scheme, host, "/".join(parts))


def parse_users_address(text: str) -> Address:
    """Read an address that goes into other people's install commands."""
    address = parse_address(text)
    if address.service or not ("://" in text or text.startswith("/")):
        raise InputError(
            "--url is not an address that conda can read", "Start it with https://, s3:// or /."
        )
    return address


def _folder(text: str) -> Address:
    try:
        return Address("file", "", str(Path(text).expanduser().resolve()))
    except RuntimeError as error:
        raise InputError(f"cannot find the folder: {error}", "Pass its full path.") from None
