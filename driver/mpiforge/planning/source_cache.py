"""The source cache. A file enters it only with the pinned hash."""

from pathlib import Path
from urllib.parse import unquote

from mpiforge import progress
from mpiforge.base import files
from mpiforge.base.download import SIGN_IN, DownloadError, download
from mpiforge.config import Source
from mpiforge.errors import MpiforgeError, UnreachableError
from mpiforge.planning import debian
from mpiforge.progress import ShowLine

# Short, since Debian's copy may stand in for a server that does not answer.
_PATIENCE_SECONDS = 15


def cached_path(source: Source, cache: Path) -> Path:
    if source.origin == "local":
        return Path(source.location)
    return cache / "sources" / source.sha256 / Path(unquote(source.public_location)).name


def fetch(source: Source, cache: Path) -> Path:
    path = cached_path(source, cache)
    if source.origin == "local":
        return path
    with files.locked(cache / "sources/.lock", "waiting for a download"):
        if path.exists() and files.sha256(path) == source.sha256:
            return path
        title = f"fetch {source.name} {source.version} ({source.origin})"
        with progress.step(title) as show, files.replacing(path) as partial:
            # apt would take what a killed run left for a finished download.
            partial.unlink(missing_ok=True)
            if source.origin == "debian":
                debian.download(source.location, partial)
            else:
                _download(source, partial, show)
            if (actual := files.sha256(partial)) != source.sha256:
                raise MpiforgeError(
                    f"{source.name} {source.version} has the wrong sha256",
                    f"from     {source.public_location}",
                    f"expected {source.sha256}",
                    f"got      {actual}",
                    "The file was discarded. Check the address and the hash in sources.yaml, "
                    "and that no proxy answers in the server's place.",
                )
    return path


def _download(source: Source, destination: Path, show: ShowLine) -> None:
    try:
        with destination.open("wb") as file:
            download(source.location, file, show, patience=_PATIENCE_SECONDS)
    except DownloadError as error:
        raise UnreachableError(
            f"cannot download {source.name} {source.version}",
            f"{source.public_location}: {error}",
            SIGN_IN if error.status in (401, 403) else "",
            f"Check the network, or download it elsewhere and pass --source {source.name}=FILE.",
        ) from None
