"""The source cache. A file enters it only with the pinned hash."""

import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from mpiforge import debian, files
from mpiforge.errors import UnreachableError, WrongHashError
from mpiforge.progress import Progress, ShowLine
from mpiforge.sources import Source

_TIMEOUT_SECONDS = 20
_ATTEMPTS = 3


class _Interrupted(UnreachableError):
    """The server was there, so another try may work."""


def cached_path(source: Source, cache: Path) -> Path:
    if source.origin == "local":
        return Path(source.location)
    return cache / "sources" / source.sha256 / Path(unquote(source.public_location)).name


def fetch(source: Source, cache: Path, progress: Progress) -> Path:
    path = cached_path(source, cache)
    if source.origin == "local":
        return path
    with files.locked(cache / "sources/.lock", lambda: progress.note("waiting for a download")):
        if path.exists() and files.sha256(path) == source.sha256:
            return path
        title = f"fetch {source.name} {source.version} ({source.origin})"
        with progress.step(title) as show, files.replacing(path) as partial:
            # apt would take what a killed run left for a finished download.
            partial.unlink(missing_ok=True)
            if source.origin == "debian":
                debian.download(source.location, partial)
            else:
                _download_with_retries(source, partial, show)
            if (actual := files.sha256(partial)) != source.sha256:
                raise WrongHashError(
                    f"{source.name} {source.version} has the wrong sha256",
                    f"from     {source.public_location}",
                    f"expected {source.sha256}",
                    f"got      {actual}",
                    "The file was discarded. Check the address and the hash in sources.yaml, "
                    "and that no proxy answers in the server's place.",
                )
    return path


def _download_with_retries(source: Source, destination: Path, show: ShowLine) -> None:
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            with destination.open("wb") as file:
                for block in _blocks(source):
                    file.write(block)
                    show(f"{file.tell() / 1e6:.1f} MB")
            return
        except _Interrupted:
            if attempt == _ATTEMPTS:
                raise
            time.sleep(attempt / 2)


def _blocks(source: Source) -> Iterator[bytes]:
    """Yield the download. Errors here are the network's; the disk's arise in the caller."""
    started = False
    try:
        with urllib.request.urlopen(source.location, timeout=_TIMEOUT_SECONDS) as response:
            started = True
            while block := response.read(1 << 18):
                yield block
            if getattr(response, "length", None):
                raise ConnectionError("the download ended early")
    except (OSError, http.client.HTTPException, ValueError) as error:
        is_http = isinstance(error, urllib.error.HTTPError)
        cause = error if is_http else getattr(error, "reason", error)
        transient = started or getattr(error, "code", 0) >= 500
        raise (_Interrupted if transient else UnreachableError)(
            f"cannot download {source.name} {source.version}",
            f"{source.public_location}: {cause}",
            f"Check the network, or download it elsewhere and pass --source {source.name}=FILE.",
        ) from None
