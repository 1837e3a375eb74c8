"""Reads a channel over HTTP, signing in as pixi and rattler-build would."""

import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from rattler import networking

from mpiforge import indexes
from mpiforge.channel import RECORD_SUFFIX
from mpiforge.download import ATTEMPTS, SIGN_IN, DownloadError, download
from mpiforge.errors import MpiforgeError
from mpiforge.progress import ShowLine
from mpiforge.stores.base import Document

# A builder's own hash has seven digits, and ours has ten.
_FOREIGN = re.compile(r"h[0-9a-f]{7}_\d+\.conda$")


class WebShelf:
    def __init__(
        self,
        address: str,
        subdirs: Iterable[str] = (),
        *,
        headers: Mapping[str, str] | None = None,
        secret_address: str | None = None,
        sign_in: str = SIGN_IN,
    ) -> None:
        """`secret_address` is asked in place of `address`, and never shown."""
        self.address = address
        self._asked = secret_address or address
        self._subdirs = list(dict.fromkeys(("noarch", *sorted(subdirs))))
        self._absent = {404}
        self._sign_in = sign_in
        has_own_sign_in = headers or secret_address
        self._client = networking.Client(headers=dict(headers or {})) if has_own_sign_in else None

    def names(self) -> set[str]:
        """A web server has no listing: return what the indexes list, and each possible record."""
        names = set()
        for subdir in self._subdirs:
            name = indexes.name_in(subdir)
            if document := self.read(name):
                index = indexes.parse(document.data, subdir, f"{self.address}/{name}")
                names |= {name, *(f"{subdir}/{file}" for file in indexes.entries(index))}
                # We are let in. A bucket that may not be listed gives this for an absent file.
                self._absent.add(403)
        if not names:
            raise MpiforgeError(
                f"{self.address} is not a channel, since it has no {indexes.name_in('noarch')}",
                f"Check the address. {self._sign_in}",
            )
        ours = (name for name in names if name.endswith(".conda") and not _FOREIGN.search(name))
        return names | {name.removesuffix(".conda") + RECORD_SUFFIX for name in ours}

    def read(self, name: str) -> Document | None:
        data = io.BytesIO()
        return Document(data.getvalue()) if self._copy(name, data, lambda line: None) else None

    def download(self, name: str, destination: Path, show: ShowLine) -> bool:
        with destination.open("wb") as file:
            return self._copy(name, file, show)

    def _copy(self, name: str, file: io.BufferedIOBase, show: ShowLine) -> bool:
        try:
            download(f"{self._asked}/{quote(name)}", file, show, self._client)
        except DownloadError as error:
            if error.status in self._absent:
                return False
            if error.status in (401, 403):
                refusal = f"{self.address} refused access ({error.status})"
                raise MpiforgeError(refusal, self._sign_in) from None
            raise MpiforgeError(
                f"cannot read {self.address}/{name} in {ATTEMPTS} tries: {error}",
                "Check the server, its certificate and the network, then run the same command.",
            ) from None
        return True
