"""Tells the files that a job writes on this host from its settings, which have the same suffixes.

A job reads its settings before anyone edits them, and so does an editor. A file that is replaced
without having been read is output, and the other hosts' old copies of it do not matter.
"""

import ctypes
import io
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# See inotify(7). A file that another is renamed over counts as deleted.
_IN_ACCESS, _IN_MODIFY, _IN_CLOSE_NOWRITE, _IN_DELETE_SELF = 0x1, 0x2, 0x10, 0x400
_IN_ONESHOT = 0x80000000
_WRITTEN = _IN_MODIFY | _IN_DELETE_SELF
_FIRST_USE = _IN_ACCESS | _IN_CLOSE_NOWRITE | _WRITTEN | _IN_ONESHOT
# The watch, what has happened, and two fields that are 0 for a file.
_EVENT = struct.Struct("iI8x")


@contextmanager
def noting(names: Iterable[str], outputs: set[str]) -> Iterator[None]:
    """Add those to `outputs` that the block writes first. One that cannot be watched is none."""
    libc = ctypes.CDLL(None)
    if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        yield
        return
    with io.FileIO(descriptor) as queue:
        mask = ctypes.c_uint32(_FIRST_USE)
        watches = {n: libc.inotify_add_watch(descriptor, os.fsencode(n), mask) for n in names}
        yield
        # Each watch tells of one use, and then of its own end.
        events = _EVENT.iter_unpack(queue.read(2 * len(watches) * _EVENT.size) or b"")
    written = {watch for watch, happened in events if happened & _WRITTEN}
    outputs.update(name for name, watch in watches.items() if watch in written)
