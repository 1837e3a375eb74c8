"""The command `run`."""

import itertools
import json
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from pytorch_mpi import settings
from pytorch_mpi.cli import display
from pytorch_mpi.cli.long_jobs import Run, after_copying
from pytorch_mpi.cluster import variables
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.hosts import find as find_hosts
from pytorch_mpi.errors import InputError, excerpt
from pytorch_mpi.findings import sanitize
from pytorch_mpi.jobs import preparation, program, report, restarts
from pytorch_mpi.jobs.preparation import Job
from pytorch_mpi.jobs.printing import Chunk
from pytorch_mpi.jobs.supervision import Outcome
from pytorch_mpi.planning import placement
from pytorch_mpi.planning.layout import NetworkOptions
from pytorch_mpi.share import checks as share_checks
from pytorch_mpi.sync.copying import Request


def run(options: Namespace) -> int:
    """Start a job through mpirun, and return its exit status."""
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    what = program.interpret(words, is_module=options.module)
    job = make_long_job(what, find_hosts(options.hostfile), options.ranks, options)
    shared = share_checks.choose(options.share)
    job = replace(job, shared=shared, stdin_rank=options.stdin)
    if options.gradients:
        job = job.given_also({settings.GRADIENTS: options.gradients})
    if options.dry_run:
        if shared:
            display.say("warning: the line mounts nothing\n  Only `run` itself shares a folder.")
        return print_command(replace(job, shared=()))
    if options.report_json:
        _require_writable(options.report_json)
    if options.report or options.report_json:
        job = job.given_also({settings.TIME_STEPS: "1"})

    script = next((word for word in words[:2] if word.endswith(".py")), words[0])
    name = options.name or sanitize(Path(script).name)
    return _Program(job, options).record(name)


def network_options(options: Namespace, chosen: dict[str, str]) -> NetworkOptions:
    return NetworkOptions(options.network, options.transport, variables.set_the_route(chosen))


def make_job(
    what: program.Program, found: list[Host], ranks: int | None, options: Namespace
) -> Job:
    chosen = variables.choose(options.env)
    return Job(what, found, ranks, network_options(options, chosen), chosen)


def make_long_job(
    what: program.Program, found: list[Host], ranks: int | None, options: Namespace
) -> Job:
    job = replace(make_job(what, found, ranks, options), min_hosts=options.min_hosts)
    if (options.min_hosts or 0) > (usable := placement.count_usable(job.hosts) or 1):
        raise InputError(
            f"--min-hosts is {options.min_hosts}, and the job has only {usable}",
            "Lower it, or list more hosts.",
        )
    given = {"PYTORCH_MPI_REPLACES": "nccl,gloo", "PYTORCH_MPI_BACKEND": "pytorch-mpi"}
    return job.given_also(given) if options.backend else job


def print_command(job: Job) -> int:
    with preparation.prepare(job, display.say) as launch:
        restarts.say_findings(launch.findings, display.say)
        if not launch.layout:
            return 1
        sys.stdout.buffer.write(os.fsencode(shlex.join(launch.command_line) + "\n"))
        return 0


class _Program(Run):
    def _tries(self) -> Iterator[Job]:
        if not self._options.sync:
            return itertools.repeat(self._job)
        return after_copying(self._job, Request(), self._say)

    def _is_up(self, attempt: Outcome) -> bool:
        return attempt.has_started

    def _show(self, chunk: Chunk) -> None:
        if not self._options.detach or chunk.rank is None:
            self._terminal.write(chunk)

    def _conclude(self, attempts: Sequence[Outcome]) -> int:
        chosen, restarted = self._job.variables, len(attempts) - 1
        made = report.make(attempts[-1], chosen, restarted, self._options.report_link)
        if self._options.report:
            self._tell(display.format_job_report(made))
        try:
            if file := self._options.report_json:
                file.write_text(json.dumps(asdict(made), indent=2) + "\n")
        except OSError as error:
            self._say(f"error: the report was not written: {error}")
            return made.status or 1
        return super()._conclude(attempts)


def _require_writable(file: Path) -> None:
    """Now, and not after a day's training."""
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(
            f"cannot write the report to {excerpt(str(file))}",
            "Name a file in a folder that exists, and that you may write to.",
        )
