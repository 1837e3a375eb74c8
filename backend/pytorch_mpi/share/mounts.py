"""Has the hosts mount the shared folders, and serves those for as long as an attempt lasts."""

import os
import shlex
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from pytorch_mpi import interpreter
from pytorch_mpi.agent.files import mounter
from pytorch_mpi.cluster import connection, protocol
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import sanitize
from pytorch_mpi.share import checks, sftp
from pytorch_mpi.share.checks import Mount

_MOUNTING_SECONDS = 60
_UNMOUNTING_SECONDS = 3
_MOUNTER = f"exec {shlex.join(interpreter.command_for_module(mounter.__name__))}"


@contextmanager
def serving(
    mounts: Sequence[Mount], job: str, on_break: Callable[[str], None], say: Callable[[str], None]
) -> Iterator[list[sftp.Folder]]:
    """The agents must be watching the job. Each mount goes when its agent has ended the job."""
    counts = Counter(mount.folder for mount in mounts)
    folders = {each: sftp.Folder(os.path.realpath(each), n, say) for each, n in counts.items()}
    streams: list[_Stream] = []
    try:
        for mount in mounts:
            streams.append(_Stream(mount, folders[mount.folder], job, on_break))
        deadline = time.monotonic() + _MOUNTING_SECONDS
        for stream in streams:
            stream.await_mount(deadline)
        yield list(folders.values())
        deadline = time.monotonic() + _UNMOUNTING_SECONDS
        for stream in streams:
            stream.await_end(deadline)
    finally:
        for stream in streams:
            stream.close()


class _Stream:
    """A login of its own, so that a checkpoint does not hold up the word that a rank has failed."""

    def __init__(
        self, mount: Mount, folder: sftp.Folder, job: str, on_break: Callable[[str], None]
    ) -> None:
        self._mount, self._is_mounted, self._has_answered = mount, False, threading.Event()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*connection.remote_shell(mount.node.host, for_bytes=True), _MOUNTER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            # Out of Ctrl-C's reach, since the ranks save after that.
            start_new_session=True,
        )
        threading.Thread(target=self._serve, args=[folder, job, on_break], daemon=True).start()

    def await_mount(self, deadline: float) -> None:
        self._has_answered.wait(max(0, deadline - time.monotonic()))
        if not self._is_mounted:
            self.await_end(time.monotonic() + _UNMOUNTING_SECONDS)
            self._errors.seek(0)
            said = sanitize(" ".join(os.fsdecode(self._errors.read()).splitlines()[-2:]))
            node, folder = self._mount
            raise CommandError(
                f"{node.name}: it cannot mount {sanitize(folder)} ({said or 'no answer'})",
                f"{mounter.IN_A_CONTAINER} {checks.without_sharing(folder)}",
            )

    def await_end(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        # srun passes this on, so that the host unmounts.
        self._process.terminate()
        self._process.wait()
        self._errors.close()

    def _serve(self, folder: sftp.Folder, job: str, on_break: Callable[[str], None]) -> None:
        def on_first_request() -> None:
            # sshfs mounts before it says anything.
            self._is_mounted = True
            self._has_answered.set()

        requests, replies = self._process.stdout, self._process.stdin
        assert requests and replies
        with suppress(OSError), requests, replies:
            # The host's shell may greet first.
            if any(line.endswith(mounter.READY) for line in requests):
                replies.write(protocol.encode([job, self._mount.folder, folder.root]))
                replies.flush()
                folder.serve(requests, replies, on_first_request)
        self._has_answered.set()
        on_break(self._mount.node.name)
