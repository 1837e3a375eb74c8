"""Reads a channel over HTTP, signing in as pixi and rattler-build would."""

import io
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from rattler import networking

from mpiforge.base.download import SIGN_IN, DownloadError, download
from mpiforge.channel import repodata
from mpiforge.channel.records import RECORD_SUFFIX
from mpiforge.errors import MpiforgeError
from mpiforge.progress import ShowLine
from mpiforge.remote.store import ReadableChannel

# A builder's own hash has seven digits, and ours has ten.
_FOREIGN = re.compile(r"h[0-9a-f]{7}_\d+\.conda$")


class WebChannel(ReadableChannel):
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
            name = repodata.name_in(subdir)
            if document := self.read(name):
                index = repodata.parse(document.data, subdir, f"{self.address}/{name}")
                names |= {name, *(f"{subdir}/{file}" for file in repodata.entries(index))}
                # We are let in. A bucket that may not be listed gives this for an absent file.
                self._absent.add(403)
        if not names:
            raise MpiforgeError(
                f"{self.address} is not a channel, since it has no {repodata.name_in('noarch')}",
                f"Check the address. {self._sign_in}",
            )
        ours = (name for name in names if name.endswith(".conda") and not _FOREIGN.search(name))
        return names | {name.removesuffix(".conda") + RECORD_SUFFIX for name in ours}

    def _copy(self, name: str, file: io.BufferedIOBase, show: ShowLine) -> str | None:
        try:
            download(f"{self._asked}/{quote(name)}", file, show, self._client)
        except DownloadError as error:
            if error.status in self._absent:
                return None
            raise error.explained(self.address, name, self._sign_in) from None
        return ""
