"""The agent's answers about the place where a shared folder is to appear."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from pytorch_mpi.agent.calls import remote
from pytorch_mpi.agent.files import inventory, manifest, mounter
from pytorch_mpi.cluster.records import MountPoint


@remote
def examine(folder: str, mark: str | None) -> MountPoint:
    """`mark` is the name of a file that the launcher has just made in its own."""
    place = mounter.place_of(folder)
    for other in mounter.find_mounts():
        if other.is_relative_to(place) or place.is_relative_to(other):
            if mounter.is_served(other):
                cause = f"another job has mounted {other} there"
                return MountPoint((cause, "Stop that job, or share another folder."))
            # All of an earlier job's processes were killed at once, so none could do this.
            mounter.unmount(other)
    if mark and os.path.lexists(Path(folder, mark)):
        return MountPoint(is_the_launchers=True)
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return MountPoint(("it has no FUSE, which --share needs", mounter.IN_A_CONTAINER))
    if not (shutil.which("sshfs") and shutil.which(mounter.FUSERMOUNT)):
        remedy = "Install it there, as with `sudo apt install sshfs`."
        return MountPoint(("it has no sshfs, which --share needs", remedy))
    paths = list(_walk(folder))
    states = manifest.states(paths, inventory.telling_progress())
    own = [path for path, state in zip(paths, states, strict=True) if state != "synced"]
    return MountPoint(own_files=own)


@remote
def digest_entries(paths: list[str]) -> dict[str, str | None]:
    on_read = inventory.telling_progress()
    return {path: manifest.digest_entry(path, on_read) for path in paths}


def _walk(folder: str) -> Iterator[str]:
    """Yield the files and links that `collect` would bring."""
    for top, folders, files in os.walk(folder):
        for path in (Path(top, name) for name in sorted([*folders, *files])):
            is_entry = path.is_symlink() or path.is_file()
            if is_entry and manifest.is_copied(str(path)[len(folder) :]):
                yield str(path)
