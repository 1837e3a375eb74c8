"""Other channels' package files, kept in the cache for mirroring and bundling."""

from pathlib import Path

from mpiforge import progress
from mpiforge.base import files
from mpiforge.base.download import DownloadError, download
from mpiforge.channel.repodata import Entry
from mpiforge.errors import MpiforgeError


def fetch(found: Entry, cache: Path) -> tuple[Path, Entry]:
    """Download what a solve or a search found, and return its path and its index entry."""
    # The entry is kept as served, with the repairs that channels make to requirements.
    entry = {key: value for key, value in found.items() if key not in ("url", "fn", "channel")}
    algorithm = "sha256" if entry.get("sha256") else "md5"
    expected = entry.get(algorithm)
    path = cache / "packages" / str(expected) / Path(found["fn"]).name
    with files.locked(cache / "packages/.lock", "waiting for a download"):
        if path.exists() and files.file_digest(path, algorithm) == expected:
            return path, entry
        with progress.step(f"fetch {path.name}") as show, files.replacing(path) as partial:
            try:
                with partial.open("wb") as file:
                    download(found["url"], file, show)
            except DownloadError as error:
                if error.status != 404:
                    raise error.explained(*found["url"].rsplit("/", 1)) from None
            if files.file_digest(partial, algorithm) != expected:
                raise MpiforgeError(
                    f"{found['url']} is gone, or lacks the {algorithm} that its index gives",
                    "Try again later, or check the channel.",
                )
    return path, entry
