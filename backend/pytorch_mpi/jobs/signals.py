"""The signals that the launcher gets while a job runs."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

# Ranks that handle these get time to save.
GRACEFUL = (signal.SIGINT, signal.SIGTERM)
# Such as Slurm sends before a time limit.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def receiving() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = [*GRACEFUL, *WARNINGS, *([] if is_under_nohup() else [signal.SIGHUP])]
    with handling(numbers, lambda number, _: received.append(number)):
        yield received


@contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            # None stands for a preloaded library's, which Python cannot put back.
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def exiting() -> AbstractContextManager[None]:
    """These signals then raise SystemExit, so that what has been started is ended."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    return handling(numbers, lambda received, _: sys.exit(128 + received))


@contextmanager
def kept_from_children() -> Iterator[None]:
    """mpirun would kill the ranks at once on Ctrl-C: https://github.com/open-mpi/ompi/issues/12149

    It has to stay in the terminal's process group to read stdin, so it starts with these blocked.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, GRACEFUL)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def is_under_nohup() -> bool:
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
