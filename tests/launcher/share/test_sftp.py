"""What a host can ask of a shared folder, with the real sftp-server behind it."""

import os
import shutil
import socket
import struct
import threading
from contextlib import contextmanager

import pytest

from pytorch_mpi.share import sftp

OPEN, WRITE, LSTAT, SETSTAT, OPENDIR, REMOVE, MKDIR, REALPATH, STAT = 3, 6, 7, 9, 11, 13, 14, 16, 17
READLINK, SYMLINK, EXTENDED, STATUS = 19, 20, 200, 101
READING, CREATING = 1, 2 | 8
OK, DENIED, UNSUPPORTED, NO_SPACE = 0, 3, 8, 14


class Client:
    def __init__(self, line):
        self._stream = line.makefile("rwb")
        self.send(1)
        assert self.receive()[0] == 2

    def send(self, kind, *fields):
        """The version of the protocol stands where other requests have their id."""
        packet = struct.pack(">BI", kind, 3)
        for field in fields:
            text = b"" if isinstance(field, int) else os.fsencode(field)
            packet += struct.pack(">I", field if isinstance(field, int) else len(text)) + text
        self._stream.write(struct.pack(">I", len(packet)) + packet)
        self._stream.flush()

    def receive(self):
        return self._stream.read(int.from_bytes(self._stream.read(4), "big"))

    def status(self):
        reply = self.receive()
        return int.from_bytes(reply[5:9], "big") if reply[0] == STATUS else OK

    def ask(self, *request):
        self.send(*request)
        return self.status()

    def create(self, path):
        self.send(OPEN, path, CREATING, 0)
        return self.receive()[9:]


@contextmanager
def served(folder):
    ours, theirs = socket.socketpair()
    streams = theirs.makefile("rb"), theirs.makefile("wb")
    server = threading.Thread(target=folder.serve, args=[*streams, lambda: None], daemon=True)
    server.start()
    with ours:
        yield Client(ours)
        ours.shutdown(socket.SHUT_RDWR)
    server.join(10)
    assert not server.is_alive()


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "shared"
    for folder in (root, tmp_path / "shared-not"):
        folder.mkdir()
        (folder / "file").write_text(folder.name)
    (root / "folder-link").symlink_to("../shared-not")
    (root / "file-link").symlink_to("../shared-not/file")
    return root


def requests(path, inside):
    yield from ((kind, path) for kind in (LSTAT, STAT, READLINK, OPENDIR, REMOVE))
    yield from ((OPEN, path, flags, 0) for flags in (READING, CREATING))
    yield from ((SETSTAT, path, 4, 0), (MKDIR, path, 0), (SYMLINK, "text", path))
    yield EXTENDED, "statvfs@openssh.com", path
    for name in ("posix-rename@openssh.com", "hardlink@openssh.com"):
        yield from ((EXTENDED, name, path, inside), (EXTENDED, name, inside, path))


@pytest.mark.parametrize(
    "way", ["{}-not/file", "{}/../shared-not/file", "{}/folder-link/file", "{}/..", "file", "{}/\0"]
)
def test_no_request_reaches_another_folder(root, way):
    with served(sftp.Folder(str(root), 1, print)) as client:
        assert client.ask(OPEN, root / "file", READING, 0) == OK
        assert {client.ask(*each) for each in requests(way.format(root), root / "file")} == {DENIED}
        assert client.ask(REALPATH, ".") == client.ask(EXTENDED, "other", "/") == UNSUPPORTED
    assert (root.parent / "shared-not/file").read_text() == "shared-not"


def test_a_link_can_be_made_and_read_but_the_server_follows_none(root):
    with served(sftp.Folder(str(root), 1, print)) as client:
        assert client.ask(READLINK, root / "file-link") == OK
        assert client.ask(OPEN, root / "file-link", READING, 0) == DENIED
        assert client.ask(OPENDIR, f"{root}/folder-link/") == DENIED
        # The second is sent before the link is there.
        client.send(SYMLINK, "../shared-not", root / "new")
        client.send(OPEN, root / "new/file", READING, 0)
        assert (client.status(), client.status()) == (OK, DENIED)


def test_the_folder_may_be_removed_and_made_anew_meanwhile(root):
    with served(sftp.Folder(str(root), 1, print)) as client:
        shutil.rmtree(root)
        assert client.ask(OPEN, root / "new", CREATING, 0) != OK
        root.mkdir()
        assert client.ask(OPEN, root / "new", CREATING, 0) == OK


def test_after_a_lost_write_no_older_checkpoint_can_be_replaced(root):
    said = []
    folder = sftp.Folder(str(root), 1, said.append)
    with served(folder) as client, served(folder) as other:
        handle = client.create(root / "new")
        assert client.ask(WRITE, handle, 0, 0, "first") == OK
        # No file system takes a file of that size.
        assert client.ask(WRITE, handle, 0x7FFFFFFF, 0xFFFFFFFF, "lost") != OK
        replacing = EXTENDED, "posix-rename@openssh.com", root / "new", root / "file"
        assert client.ask(*replacing) == other.ask(REMOVE, root / "file") == NO_SPACE
        assert other.ask(OPEN, root / "file", READING, 0) == OK
    assert (folder.has_lost_data, len(said), (root / "file").read_text()) == (True, 1, "shared")
