"""The `pytorch-mpi` command. Only this package prints for it."""

import os
import signal
import sys
from collections.abc import Sequence

from pytorch_mpi.cli import parser
from pytorch_mpi.errors import CommandError


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        chosen = parser.parse(arguments)
        status: int = chosen.command(chosen)
        sys.stdout.flush()
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error}\n  Check the current folder, and the free space.", file=sys.stderr)
        return 1
    return status
