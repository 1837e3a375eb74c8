"""Runs beside the agent, and keeps a shared folder mounted until the job has ended on this host.

Its stdin and stdout lead to the launcher's SFTP server. No rank may outlive the mount, since it
would write to this host's own disk in its place.
"""

import errno
import functools
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytorch_mpi.agent import processes
from pytorch_mpi.agent.calls import in_background
from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import Event

READY = protocol.encode(Event("hello"))
# What `mount` shows as the server's name.
_SOURCE = "pytorch-mpi"
FUSERMOUNT = "fusermount3"
IN_A_CONTAINER = "A container needs `--device /dev/fuse --cap-add SYS_ADMIN`."
_OPTIONS = (
    # The older name of `passive`, which Ubuntu 20.04 does not know yet: use stdin and stdout.
    "slave",
    # Nothing is remembered, so that what another host has closed is seen at once.
    "dir_cache=no,attr_timeout=0,entry_timeout=0,negative_timeout=0",
    "max_read=65536,max_write=65536",
)
# Since 3.7.6, sshfs refuses links such as those in Hugging Face's cache.
_ALL_LINKS = "no_contain_symlinks"
_PATIENCE_SECONDS = 2


def main() -> None:
    os.write(1, READY)
    job, folder, root = protocol.decode(sys.stdin.buffer.readline())
    place, endings = place_of(folder), queue.SimpleQueue[object]()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: endings.put(None))
    processes.ignore_warning_signals()
    try:
        agent = socket.socket(socket.AF_UNIX)
        agent.connect(protocol.agent_socket(job))
        agent.sendall(protocol.encode(job) + protocol.encode(Event("mounted")))
        place.mkdir(parents=True, exist_ok=True)
        # We keep this pipe open. When the launcher has gone, a write then waits until its rank is
        # killed, where an error from close() might be overlooked.
        replies, feeding = os.pipe()
        feeder = subprocess.Popen(["cat"], stdout=feeding)
        sshfs = subprocess.Popen(_command(root, place), stdin=replies, cwd="/")
    except OSError as error:
        sys.exit(str(error))
    in_background(lambda: endings.put(protocol.decode(agent.makefile("rb").readline())))
    in_background(lambda: endings.put(sshfs.wait()))
    if endings.get() != Event("ended", 0):
        # A look at a rank that waits for the mount can itself wait.
        find = functools.partial(processes.find_marked, job)
        killing = threading.Thread(target=processes.kill_all, args=[find], daemon=True)
        killing.start()
        killing.join(_PATIENCE_SECONDS)
    for each in (sshfs, feeder):
        each.kill()
        each.wait()
    if place in find_mounts():
        unmount(place)
    os._exit(0)


def place_of(folder: str) -> Path:
    return Path(os.path.realpath(folder))


def find_mounts() -> Iterator[Path]:
    """From the kernel's list, since a look at one whose launcher is cut off would hang."""
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        source, place, *_ = line.split(b" ")
        if source.startswith(f"{_SOURCE}:".encode()):
            plain = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), place)
            yield Path(os.fsdecode(plain))


def is_served(place: Path) -> bool:
    answers = queue.Queue[int | None]()

    def look() -> None:
        try:
            os.statvfs(place)
            answers.put(None)
        except OSError as error:
            answers.put(error.errno)

    in_background(look)
    with suppress(queue.Empty):
        return answers.get(timeout=_PATIENCE_SECONDS) != errno.ENOTCONN
    return True


def unmount(place: Path) -> None:
    """Also if something still has a file open there."""
    subprocess.run([FUSERMOUNT, "-uqz", "--", place], stdin=subprocess.DEVNULL)


def _command(root: str, place: Path) -> list[str]:
    known = subprocess.run(["sshfs", "-h"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    # The user may have other numbers on the launcher.
    options = [*_OPTIONS, f"uid={os.getuid()},gid={os.getgid()}"]
    options += [_ALL_LINKS] * (_ALL_LINKS.encode() in known)
    return ["sshfs", "-f", "-o", ",".join(options), f"{_SOURCE}:{root}", str(place)]
