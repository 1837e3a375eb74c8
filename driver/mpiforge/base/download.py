"""Downloads through py-rattler, which signs in as pixi and rattler-build do."""

import asyncio
import io
import re
import shutil
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass, url2pathname

from rattler import networking, package_streaming

from mpiforge.errors import MpiforgeError
from mpiforge.progress import ShowLine, megabytes

_ATTEMPTS = 3
SIGN_IN = "Put the credentials in ~/.netrc, or sign in with `pixi auth login`."


class DownloadError(Exception):
    """Its text names no address, since that can hold a token."""

    def __init__(self, status: int | None, cause: str = "") -> None:
        super().__init__(cause or f"it answered {status}")
        self.status = status

    def explained(self, folder: str, name: str, sign_in: str = SIGN_IN) -> MpiforgeError:
        if self.status in (401, 403):
            return MpiforgeError(f"{folder} refused access ({self.status})", sign_in)
        return MpiforgeError(
            f"cannot read {folder}/{name} in {_ATTEMPTS} tries: {self}",
            "Check the server, its certificate and the network, then run the same command.",
        )


class _Writer:
    def __init__(self, file: io.BufferedIOBase, show: ShowLine) -> None:
        file.seek(0)
        file.truncate()
        self._file, self._show = file, show
        self.count = 0
        self.failure: OSError | None = None

    def write(self, block: bytes) -> None:
        try:
            self.count += self._file.write(block)
        except OSError as error:
            self.failure = error
            raise
        self._show(megabytes(self.count))


def download(
    url: str,
    file: io.BufferedIOBase,
    show: ShowLine,
    client: networking.Client | None = None,
    *,
    patience: float = 60,
) -> None:
    """Raise DownloadError for the server's or the network's faults, and OSError for the disk's.

    A try ends when nothing has arrived for `patience` seconds.
    """
    if url.startswith("file://"):
        _copy(Path(url2pathname(urlsplit(url).path)), file)
        return
    # It must not retry by itself, which would write the start of the file twice.
    client = client or networking.Client.default_client(max_retries=0)
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt / 2)
        writer = _Writer(file, show)
        try:
            asyncio.run(_transfer(client, url, writer, patience))
            return
        # py-rattler's errors share no base class.
        except Exception as error:
            status = status_in(str(error))
        if writer.failure:
            raise writer.failure
        if status in (401, 403, 404):
            break
    raise DownloadError(status, "" if status else _why_unanswered(url))


def _copy(original: Path, file: io.BufferedIOBase) -> None:
    if not original.is_file():
        raise DownloadError(404, "there is no such file")
    with original.open("rb") as source:
        shutil.copyfileobj(source, file)


async def _transfer(client: networking.Client, url: str, writer: _Writer, patience: float) -> None:
    task = asyncio.ensure_future(package_streaming.download_to_writer(client, url, writer))
    while not task.done():
        before = writer.count
        await asyncio.wait([task], timeout=patience)
        if not task.done() and writer.count == before:
            raise TimeoutError
    task.result()


def status_in(message: str) -> int | None:
    """Find the HTTP status in a message of rattler's, as in `(404 Not Found)` or `(HTTP 404)`."""
    found = re.search(r"[( ]([45]\d\d)(?: [A-Z][a-z]|(?<=HTTP ...)\))", message)
    return int(found[1]) if found else None


def _why_unanswered(url: str) -> str:
    """py-rattler does not say why it could not connect, so a plain connection is asked."""
    address = urlsplit(url)
    port = address.port or (443 if address.scheme == "https" else 80)
    if address.scheme not in getproxies() or proxy_bypass(address.hostname or ""):
        try:
            socket.create_connection((address.hostname, port), 5).close()
        except OSError as error:
            return f"no answer ({error.strerror or error})"
    return "no answer, a certificate that is not trusted, or an answer that broke off"
