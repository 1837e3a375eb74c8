"""Other channels' package files, kept in the cache for mirroring and bundling."""

from pathlib import Path
from urllib.parse import unquote

from mpiforge import files
from mpiforge.errors import WrongHashError
from mpiforge.indexes import Entry
from mpiforge.progress import Progress
from mpiforge.stores.folder import FolderStore
from mpiforge.stores.web import WebShelf


def fetch(found: Entry, cache: Path, progress: Progress) -> tuple[Path, Entry]:
    """Download what a solve or a search found, and return its path and its index entry."""
    # The entry is kept as served, with the repairs that channels make to requirements.
    entry = {key: value for key, value in found.items() if key not in ("url", "fn", "channel")}
    file = Path(found["fn"]).name
    algorithm, digest = ("sha256", files.sha256) if entry.get("sha256") else ("md5", files.md5)
    expected = entry.get(algorithm)
    store = cache / "packages"
    path = store / str(expected) / file
    folder, _, name = found["url"].rpartition("/")
    with files.locked(store / ".lock", lambda: progress.note("waiting for a download")):
        if not (path.exists() and digest(path) == expected):
            is_local = folder.startswith("file://")
            shelf = FolderStore(Path(unquote(folder[7:]))) if is_local else WebShelf(folder)
            with progress.step(f"fetch {file}") as show, files.replacing(path) as partial:
                if not shelf.download(unquote(name), partial, show) or digest(partial) != expected:
                    raise WrongHashError(
                        f"{folder}/{name} is gone, or lacks the {algorithm} that its index gives",
                        "Try again later, or check the channel.",
                    )
    return path, entry
