"""The command line. Only this package prints."""

import errno
import os
import signal
import sys
from typing import NoReturn

import click

from mpiforge import progress
from mpiforge.cli import display
from mpiforge.cli.commands import mpiforge
from mpiforge.errors import InputError, MpiforgeError

_INTERRUPTED = 130


def _explain(error: OSError) -> MpiforgeError:
    place = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "Free some space on that disk and build again. Finished packages are kept."
    else:
        remedy = "Check the path and its permissions, or choose another with an option."
    return MpiforgeError(f"{place}{error.strerror or error}", remedy)


def _run() -> int:
    try:
        return int(mpiforge(prog_name="mpiforge", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "mpiforge"
        raise InputError(error.format_message(), f"See `{command} --help`.") from None
    except OSError as error:
        raise _explain(error) from None


def _exit(status: int) -> NoReturn:
    """Skip Python's shutdown, during which py-rattler's threads can crash the process."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            status = status or 1
    os._exit(status)


def main() -> None:
    progress.reporter = display.TerminalReporter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = _run()
    except MpiforgeError as error:
        display.error(error)
        status = error.exit_code
    except (KeyboardInterrupt, click.Abort):
        display.say("interrupted: the same command goes on from the last finished package")
        status = _INTERRUPTED
    _exit(status)
