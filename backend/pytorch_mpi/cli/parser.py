"""Parses the command line. It uses argparse, since click may be missing beside PyTorch."""

import argparse
import ipaddress
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from pytorch_mpi import settings, version
from pytorch_mpi.bench import options as bench_options
from pytorch_mpi.cli import commands, defaults, file_commands, job_commands, running, serving
from pytorch_mpi.cluster.host import checked_number
from pytorch_mpi.cluster.protocol import LEAST_LOST_AFTER_SECONDS
from pytorch_mpi.errors import InputError, excerpt
from pytorch_mpi.history import registry
from pytorch_mpi.jobs.supervisor import Limits
from pytorch_mpi.serving.options import port_number

Parser = argparse.ArgumentParser
T = TypeVar("T")

# It has a --no- form, with which a command overrides its default.
_SWITCH = argparse.BooleanOptionalAction
_JOB = "its name or its number"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser, configurable = make_parser()
    # A broken file is in the way neither of --help nor of `stop`.
    words = list(sys.argv[1:] if arguments is None else arguments)
    chosen = _parse(parser, words)
    if (name := chosen.command.__name__) not in configurable or chosen.no_config:
        return chosen
    configurable[name].set_defaults(**defaults.read(configurable).get(name, {}))
    return _parse(parser, words)


def _parse(parser: Parser, words: list[str]) -> argparse.Namespace:
    if words[:1] != [serving.serve.__name__]:
        return parser.parse_args(words)
    chosen, others = parser.parse_known_args(words)
    # We do not know which of vLLM's options take a value.
    if others and words.index(others[0], 1) < words.index(chosen.served, 1):
        raise InputError(
            "an option that may be vLLM's comes before the model",
            "Name the model first: pytorch-mpi serve MODEL --max-model-len 4096",
        )
    chosen.others = others
    return chosen


def make_parser() -> tuple[Parser, defaults.Commands]:
    """Also return the commands that take defaults from a file."""
    parser = Parser(
        prog="pytorch-mpi",
        description="Runs PyTorch jobs over MPI.",
        # So that the version stays on one line.
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version.describe()}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    configurable = {}

    def add(command: Callable[[argparse.Namespace], int], *, has_defaults: bool = True) -> Parser:
        summary = command.__doc__
        child = subparsers.add_parser(
            command.__name__, help=summary, description=summary, allow_abbrev=False
        )
        child.set_defaults(command=command)
        if has_defaults:
            child.add_argument("--no-config", action="store_true", help=f"ignore {defaults.NAME}")
            configurable[command.__name__] = child
        return child

    run = add(running.run)
    _add_launch_options(run, "the hosts' slots, or else one for each GPU")
    _add_backend(run, "the script")
    run.add_argument(
        "--gradients",
        type=str.lower,
        choices=settings.GRADIENTS_CHOICES,
        help="how DistributedDataParallel sends them (default: exact)",
    )
    _add_file_options(run)
    _add_long_job_options(run)
    _add_report_options(run)
    _add_terminal_options(run, "the job has started", "script")
    run.add_argument(
        "--stdin",
        type=_at_least(0),
        default=0,
        metavar="RANK",
        help="give this rank the input, as for pdb (default: 0)",
    )
    run.add_argument("-m", "--module", action="store_true", help="run SCRIPT as `python -m` does")
    run.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT...",
        help="a Python script or any other command, and its arguments",
    )

    serve = add(serving.serve)
    serve.add_argument(
        "served", type=_not_empty, metavar="MODEL", help="a Hugging Face model, or its folder"
    )
    serve.add_argument(
        "--host",
        type=_not_empty,
        metavar="ADDRESS",
        help="to listen on; 0.0.0.0 opens the server to all networks (default: 127.0.0.1)",
    )
    serve.add_argument("--port", type=_checked(port_number), help="default: 8000")
    _add_launch_options(serve, "the hosts' slots, or else one for each GPU", "the split")
    _add_backend(serve, "vLLM")
    _add_long_job_options(serve)
    _add_terminal_options(serve, "the server answers", "model")

    sync = add(file_commands.sync)
    sync.add_argument(
        "paths",
        nargs="*",
        type=_path,
        metavar="PATH",
        help="files or folders to copy in place of the current folder, ignored by git or not",
    )
    _add_hostfile(sync)
    sync.add_argument(
        "--model",
        action="append",
        default=[],
        type=_not_empty,
        metavar="NAME[@REVISION]",
        help="copy this Hugging Face model, which is downloaded here if need be; repeatable",
    )
    sync.add_argument(
        "--environment",
        action="store_true",
        help="also make the hosts' Python environments equal to this one",
    )
    sync.add_argument(
        "--overwrite",
        action="store_true",
        help="also replace what a host has made or changed, which is set aside there",
    )

    collect = add(file_commands.collect)
    collect.add_argument("paths", nargs="+", type=_path, metavar="PATH", help="a file or a folder")
    _add_hostfile(collect)

    jobs = add(job_commands.jobs, has_defaults=False)
    jobs.add_argument("job", nargs="?", metavar="JOB", help=_JOB)
    jobs.add_argument("--json", action="store_true", help="print JSON instead of a table")
    logs = add(job_commands.logs, has_defaults=False)
    logs.add_argument("job", metavar="JOB", help=_JOB)
    logs.add_argument("--rank", type=_at_least(0), metavar="R", help="only this rank's")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job has ended")
    add(job_commands.stop, has_defaults=False).add_argument("job", metavar="JOB", help=_JOB)

    hosts = add(commands.hosts)
    hosts.add_argument(
        "hostfile", nargs="?", type=_path, metavar="FILE", help="default: the job's allocation"
    )
    hosts.add_argument("--json", action="store_true", help="print [{host, slots}]")

    doctor = add(commands.doctor)
    _add_cluster_options(doctor)
    doctor.add_argument(
        "--timeout",
        type=_positive,
        default=120,
        metavar="SECONDS",
        help="for each trial job (default: 120)",
    )
    doctor.add_argument(
        "--gpu",
        action="store_true",
        help="check and time each way to send GPU tensors, on two ranks, and say which to use",
    )
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")

    bench = add(commands.bench)
    _add_launch_options(bench, "the hosts' slots, and at least 2")
    bench_options.add_arguments(bench)
    return parser, configurable


def _add_backend(parser: Parser, program: str) -> None:
    parser.add_argument(
        "--backend",
        type=str.lower,
        choices=("mpi",),
        help=f"carry the job on the mpi backend, whichever {program} names",
    )


def _add_file_options(run: Parser) -> None:
    run.add_argument("--sync", action=_SWITCH, help="first copy this folder to the hosts")
    run.add_argument(
        "--share",
        action="append",
        default=[],
        type=_path,
        metavar="FOLDER",
        help="all hosts see this machine's folder at that path while the job runs; repeatable",
    )


def _add_long_job_options(run: Parser) -> None:
    run.add_argument(
        "--max-restarts",
        type=_at_least(0),
        default=0,
        metavar="N",
        help="start a job that has failed again, this often (default: 0)",
    )
    run.add_argument(
        "--min-hosts",
        type=_positive,
        metavar="M",
        help="start without hosts that do not answer, if this many do (default: all)",
    )
    run.add_argument(
        "--lost-after",
        type=_at_least(LEAST_LOST_AFTER_SECONDS),
        default=Limits.lost_after,
        metavar="SECONDS",
        help="end the job when a host has been cut off for this long (default: %(default)s)",
    )
    run.add_argument(
        "--grace",
        type=_at_least(0),
        default=Limits.grace,
        metavar="SECONDS",
        help="how long ranks that handle SIGTERM or Ctrl-C get to save (default: %(default)s)",
    )


def _add_report_options(run: Parser) -> None:
    run.add_argument(
        "--report",
        action=_SWITCH,
        help="print where the time went, and what more boards would gain",
    )
    run.add_argument("--report-json", type=_path, metavar="FILE", help="write that report as JSON")
    run.add_argument(
        "--report-link",
        type=_positive,
        metavar="MBIT",
        help="predict for links of so many Mbit/s (default: the job's own, or else 1000)",
    )


def _add_terminal_options(run: Parser, up: str, source_of_name: str) -> None:
    run.add_argument("--detach", action=_SWITCH, help=f"return once {up}, and leave it running")
    run.add_argument(
        "--name",
        type=_checked(registry.checked_name),
        help=f"for `jobs`, `logs` and `stop` (default: the {source_of_name}'s)",
    )
    run.add_argument("--tag-output", action=_SWITCH, help="put the rank before each line")


def _add_hostfile(parser: Parser) -> None:
    parser.add_argument(
        "--hostfile",
        type=_path,
        metavar="FILE",
        help="default: the allocation of Slurm or PBS, or else this machine",
    )


def _add_cluster_options(parser: Parser) -> None:
    _add_hostfile(parser)
    parser.add_argument(
        "--network",
        type=_network,
        metavar="NAME|SUBNET",
        help="such as eth0 or 10.0.0.0/24 (default: the best that the hosts share)",
    )
    parser.add_argument(
        "--transport", type=str.lower, choices=("tcp", "ucx"), help="default: ucx on RDMA, else tcp"
    )
    parser.add_argument(
        "-x",
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="also give every rank this secret or host's variable, or all that match a pattern "
        "such as 'HF_*'; repeatable",
    )


def _add_launch_options(
    parser: Parser, default_ranks: str, printed: str = "the mpirun command"
) -> None:
    parser.add_argument(
        "-n",
        "-np",
        dest="ranks",
        type=_positive,
        metavar="N",
        help=f"the number of ranks in all (default: {default_ranks})",
    )
    _add_cluster_options(parser)
    parser.add_argument("--dry-run", action="store_true", help=f"print {printed}")


def _checked(check: Callable[[str], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return check(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(f"{error.cause}. {error.remedy}") from None

    return convert


def _at_least(least: int) -> Callable[[str], int]:
    return _checked(lambda text: checked_number(text, "valid number", least=least))


_positive = _at_least(1)


def _not_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty. Check that your shell's variable is set.")
    return text


def _path(text: str) -> Path:
    """An empty one would mean the current folder, with all that git ignores in it."""
    return Path(_not_empty(text))


def _network(text: str) -> str:
    if "/" in text:
        try:
            ipaddress.IPv4Network(text, strict=False)
        except ValueError:
            message = f"{excerpt(text)} is not a subnet such as 10.0.0.0/24"
            raise argparse.ArgumentTypeError(message) from None
    return text
