"""Serves one folder to the hosts' sshfs, through OpenSSH's sftp-server.

That server would show the whole disk, and only root can confine it on Ubuntu 24.04. So each request
is looked at first. The packets are those of draft-ietf-secsh-filexfer-02 and OpenSSH's PROTOCOL.
"""

import os
import shutil
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, NamedTuple

from pytorch_mpi.errors import CommandError

# What ssh and the pipes hold of one host's writes, each of which has returned to its program.
RESERVE_BYTES_PER_HOST = 4 << 20
_MOST_PACKET_BYTES = 256 << 10
_PLACES = ("/usr/lib/openssh", "/usr/libexec/openssh", "/usr/lib/ssh", f"{sys.prefix}/libexec")
_INIT, _OPEN, _CLOSE, _WRITE, _STATUS, _EXTENDED = 1, 3, 4, 6, 101, 200
_FSYNC = b"fsync@openssh.com"
_OPEN_FOR_WRITING = 0x2 | 0x4 | 0x8 | 0x10
_OK, _DENIED, _UNSUPPORTED, _NO_SPACE = 0, 3, 8, 14
# What a request's first strings are: a path whose last part the server follows if it is a link, a
# path whose last part it takes as it is, or a link's text.
_FOLLOWED, _ITSELF, _TEXT = "followed", "itself", "text"


class _Kind(NamedTuple):
    strings: tuple[str, ...] = ()
    changes_files: bool = False


_KINDS: dict[int | bytes, _Kind] = {
    _INIT: _Kind(),
    _OPEN: _Kind((_FOLLOWED,)),
    _CLOSE: _Kind(),
    5: _Kind(),  # READ
    _WRITE: _Kind((), True),
    7: _Kind((_ITSELF,)),  # LSTAT
    8: _Kind(),  # FSTAT
    9: _Kind((_FOLLOWED,), True),  # SETSTAT
    10: _Kind((), True),  # FSETSTAT
    11: _Kind((_FOLLOWED,)),  # OPENDIR
    12: _Kind(),  # READDIR
    13: _Kind((_ITSELF,), True),  # REMOVE
    14: _Kind((_ITSELF,), True),  # MKDIR
    15: _Kind((_ITSELF,), True),  # RMDIR
    17: _Kind((_FOLLOWED,)),  # STAT
    19: _Kind((_ITSELF,)),  # READLINK
    20: _Kind((_TEXT, _ITSELF), True),  # SYMLINK, in OpenSSH's order
    b"posix-rename@openssh.com": _Kind((_ITSELF, _ITSELF), True),
    b"hardlink@openssh.com": _Kind((_ITSELF, _ITSELF), True),
    b"statvfs@openssh.com": _Kind((_FOLLOWED,)),
    _FSYNC: _Kind(),
}


def find_server() -> str:
    if found := shutil.which("sftp-server", path=os.pathsep.join(_PLACES)):
        return found
    raise CommandError(
        "--share needs sftp-server on this machine",
        "Install it, as with `sudo apt install openssh-sftp-server`.",
    )


class Folder:
    """sshfs tells of a failed write at the next one, or at close(), whose result torch.save and
    safetensors ignore. So writes are failed while there is still room for those under way, and
    after one that is really lost, the hosts can change nothing, such as an older checkpoint.
    """

    def __init__(self, root: str, hosts: int, say: Callable[[str], None]) -> None:
        """`root` has no link in it."""
        self.root, self.has_lost_data = root, False
        self._reserve, self._say = hosts * RESERVE_BYTES_PER_HOST, say
        self._has_said_full = False
        # No host can put a link in place between another's check and its use.
        self._paths = threading.Lock()

    def serve(self, requests: IO[bytes], replies: IO[bytes], on_first: Callable[[], None]) -> None:
        """Return when the host's stream has ended, or is no SFTP."""
        server = subprocess.Popen(
            [find_server()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A detached job must not keep its login's open.
            stderr=subprocess.DEVNULL,
            # Out of Ctrl-C's reach, since the ranks save after that.
            start_new_session=True,
        )

        def ask(request: bytes) -> bytes:
            assert server.stdin and server.stdout
            _send(server.stdin, request)
            return _receive(server.stdout)

        with suppress(OSError, EOFError, struct.error), server:
            _send(replies, self._answer(_receive(requests), ask))
            on_first()
            while True:
                _send(replies, self._answer(_receive(requests), ask))

    def _answer(self, request: bytes, ask: Callable[[bytes], bytes]) -> bytes:
        strings = _strings(request)
        name = next(strings)[0] if request[0] == _EXTENDED else request[0]
        if (kind := _KINDS.get(name)) is None:
            return _status(request, _UNSUPPORTED)
        fields = list(zip(kind.strings, strings, strict=False))
        opens_for_writing = name == _OPEN and _number(request, fields[0][1][1]) & _OPEN_FOR_WRITING
        if self.has_lost_data and (kind.changes_files or opens_for_writing):
            return _status(request, _NO_SPACE)
        if opens_for_writing and self._is_full():
            return _status(request, _NO_SPACE)
        with self._paths if fields else nullcontext():
            if not all(self._may_use(text, role) for role, (text, _) in fields):
                return _status(request, _DENIED)
            reply = ask(request)
        if name in (_WRITE, _CLOSE, _FSYNC) and _number(reply, 5) != _OK:
            self.has_lost_data = True
            self._say(
                f"error: a write to the shared folder {self.root} has failed, and the hosts can "
                "change nothing more in it\n  Make room on its disk, and remove the last save."
            )
        elif name == _WRITE and self._is_full():
            return _status(request, _NO_SPACE)
        return reply

    def _may_use(self, text: bytes, role: str) -> bool:
        """A host's kernel follows links itself, so the server never has to."""
        path = Path(os.fsdecode(text))
        if role == _TEXT:
            return True
        is_plain = os.fsencode(path) == text and ".." not in path.parts and b"\0" not in text
        followed = [path, *path.parents] if role == _FOLLOWED else path.parents
        return (
            is_plain and path.is_relative_to(self.root) and not any(map(os.path.islink, followed))
        )

    def _is_full(self) -> bool:
        try:
            room = shutil.disk_usage(self.root)
        except FileNotFoundError:  # A rank on this machine may be making the folder anew.
            return False
        # Some file systems give no size.
        is_full = room.total > 0 and room.free < self._reserve
        if is_full and not self._has_said_full:
            self._has_said_full = True
            self._say(
                f"error: the disk of the shared folder {self.root} is full, so the hosts' writes "
                "fail\n  Make room on it, or share a folder on another disk."
            )
        return is_full


def _strings(request: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each with the offset of what follows it. They come after the type and the id."""
    offset = 5
    while True:
        start = offset + 4
        offset = start + _number(request, offset)
        yield request[start:offset], offset


def _number(packet: bytes, offset: int) -> int:
    number: int = struct.unpack_from(">I", packet, offset)[0]
    return number


def _status(request: bytes, code: int) -> bytes:
    return struct.pack(">BIIII", _STATUS, _number(request, 1), code, 0, 0)


def _receive(stream: IO[bytes]) -> bytes:
    size = _number(stream.read(4), 0)
    if not 0 < size <= _MOST_PACKET_BYTES or len(packet := stream.read(size)) < size:
        raise EOFError
    return packet


def _send(stream: IO[bytes], packet: bytes) -> None:
    stream.write(struct.pack(">I", len(packet)) + packet)
    stream.flush()
