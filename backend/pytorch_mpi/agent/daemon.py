"""Runs mpirun or its daemon for workers that another launcher has started."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from pytorch_mpi.agent import monitor
from pytorch_mpi.agent.calls import in_background, remote
from pytorch_mpi.cluster import protocol

FOLDER_VARIABLE = "PYTORCH_MPI_FOLDER"
# Two named pipes join a placeholder to its worker, and each finds that the other has gone when one
# is closed. The placeholder's variables pass through the second, and an empty one ends them.
FROM_WORKER, TO_WORKER = "from", "to"
PLACEHOLDER = f"""
pipes=${FOLDER_VARIABLE}/$OMPI_COMM_WORLD_RANK
exec <"$pipes.{FROM_WORKER}" 3>"$pipes.{TO_WORKER}"
cat /proc/$$/environ >&3 && printf '\\0' >&3
read -r _ || exit 0
"""
# It takes the place of ssh, and leaves the command in a file that has the host's name.
REMOTE_SHELL = "remote-shell"
_REMOTE_SHELL = f'cd "${FOLDER_VARIABLE}" && printf "%s\\n" "$*" >"$1.new" && mv "$1.new" "$1"\n'

_mpi_has_started = threading.Event()


@remote
def run_daemon(command: list[str], variables: dict[str, str], ranks: list[int]) -> None:
    """The agent ends with it."""
    folder = Path(variables[FOLDER_VARIABLE])
    folder.mkdir(mode=0o700)
    monitor.at_exit.callback(shutil.rmtree, folder, ignore_errors=True)
    (folder / REMOTE_SHELL).write_text(_REMOTE_SHELL)
    for rank in ranks:
        for pipe in (FROM_WORKER, TO_WORKER):
            os.mkfifo(folder / f"{rank}.{pipe}")
    with (folder / "output").open("wb") as output:
        daemon = subprocess.Popen(
            command, env=variables, cwd="/", stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )

    def follow() -> None:
        try:
            if daemon.wait() != -signal.SIGKILL and not _mpi_has_started.is_set():
                os.write(sys.stderr.fileno(), (folder / "output").read_bytes())
        finally:
            monitor.abandon()

    in_background(follow)


@remote
def note_start(folder: str) -> None:
    """MPI has mapped what it needs, and what is removed now is not left by any kind of ending."""
    _mpi_has_started.set()
    shutil.rmtree(folder, ignore_errors=True)


def await_end() -> None:
    """mpirun lets the other ranks finish, or ends them. A cut link would hold it up."""
    if _mpi_has_started.is_set():
        time.sleep(protocol.GRACE_SECONDS)
