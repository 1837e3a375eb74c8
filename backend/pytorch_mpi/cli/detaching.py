"""`run --detach`: the launcher goes on in the background, and the command returns."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from pytorch_mpi.agent import processes
from pytorch_mpi.jobs import signals


def fork() -> Callable[[], None]:
    """Return only in the child, with what it calls once the job has started.

    Until then the child prints to the terminal, and its end is the command's.
    No other thread may run yet.
    """
    waiting, telling = os.pipe()
    if child := os.fork():
        os.close(telling)
        with signals.handling(signals.GRACEFUL, lambda number, _: os.kill(child, number)):
            if os.read(waiting, 1):
                sys.exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        sys.exit(processes.as_shell_reports(status))
    os.close(waiting)
    os.setsid()
    # A shell starts a job in its background with this ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    nothing = os.open(os.devnull, os.O_RDWR)
    if os.isatty(0):
        os.dup2(nothing, 0)

    def let_go() -> None:
        # ssh would not return while these are open.
        for stream in (1, 2):
            os.dup2(nothing, stream)
        with suppress(BrokenPipeError):
            os.write(telling, b"\0")

    return let_go
