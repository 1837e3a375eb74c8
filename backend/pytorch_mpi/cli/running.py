"""The command `run`."""

import errno
import itertools
import json
import os
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from pytorch_mpi import settings
from pytorch_mpi.cli import detaching, display, file_commands
from pytorch_mpi.cli.terminal import Terminal
from pytorch_mpi.cluster import protocol, variables
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.hosts import find as find_hosts
from pytorch_mpi.errors import CommandError, InputError, excerpt
from pytorch_mpi.findings import Finding, has_faults, sanitize
from pytorch_mpi.history import recorder, registry
from pytorch_mpi.jobs import preparation, program, report, restarts, signals, supervision
from pytorch_mpi.jobs.preparation import Job, Say
from pytorch_mpi.jobs.printing import STDERR, Chunk
from pytorch_mpi.jobs.supervision import Outcome
from pytorch_mpi.jobs.supervisor import Phase
from pytorch_mpi.planning import placement
from pytorch_mpi.planning.layout import NetworkOptions
from pytorch_mpi.share import checks as share_checks
from pytorch_mpi.sync.copying import Request


def run(options: Namespace) -> int:
    """Start a job through mpirun, and return its exit status."""
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    what = program.interpret(words, is_module=options.module)
    job = make_job(what, find_hosts(options.hostfile), options.ranks, options)
    if (options.min_hosts or 0) > (usable := placement.count_usable(job.hosts) or 1):
        raise InputError(
            f"--min-hosts is {options.min_hosts}, and the job has only {usable}",
            "Lower it, or list more hosts.",
        )
    shared = share_checks.choose(options.share)
    job = replace(job, min_hosts=options.min_hosts, shared=shared, stdin_rank=options.stdin)
    if options.backend:
        given = {"PYTORCH_MPI_REPLACES": "nccl,gloo", "PYTORCH_MPI_BACKEND": "pytorch-mpi"}
        job = job.given_also(given)
    if options.gradients:
        job = job.given_also({settings.GRADIENTS: options.gradients})
    if options.dry_run:
        if shared:
            display.say("warning: the line mounts nothing\n  Only `run` itself shares a folder.")
        return print_command(replace(job, shared=()))
    if options.report_json:
        _require_writable(options.report_json)
    job = job.given_also({protocol.REPORT_VARIABLE: "1"})
    if options.report or options.report_json:
        job = job.given_also({settings.TIME_STEPS: "1"})
    preparation.require_single_launcher()

    script = next((word for word in words[:2] if word.endswith(".py")), words[0])
    name = options.name or sanitize(Path(script).name)
    let_go = detaching.fork() if options.detach else None
    return _Run(job, options, let_go).record(name)


def network_options(options: Namespace, chosen: dict[str, str]) -> NetworkOptions:
    return NetworkOptions(options.network, options.transport, variables.set_the_route(chosen))


def make_job(
    what: program.Program, found: list[Host], ranks: int | None, options: Namespace
) -> Job:
    chosen = variables.choose(options.env)
    return Job(what, found, ranks, network_options(options, chosen), chosen)


def print_command(job: Job) -> int:
    with preparation.prepare(job, display.say) as launch:
        restarts.say_findings(launch.findings, display.say)
        if not launch.layout:
            return 1
        sys.stdout.buffer.write(os.fsencode(shlex.join(launch.command_line) + "\n"))
        return 0


class _Run:
    """Joins a job to its record, its log and the terminal."""

    def __init__(self, job: Job, options: Namespace, let_go: Callable[[], None] | None) -> None:
        self._job, self._options, self._let_go = job, options, let_go
        self._recorder = recorder.Recorder(variables.find_secrets(job.variables), self._lose_log)
        self._terminal = Terminal(is_tagged=options.tag_output)
        self._printing_error: OSError | None = None
        self._has_lost_reader = False

    def record(self, name: str) -> int:
        hosts = [host.name for host in self._job.hosts]
        entry = recorder.describe(name, hosts, self._job.shared)
        with (
            signals.exiting(),
            self._recorder.recording(entry, is_name_chosen=bool(self._options.name)),
        ):
            state: registry.State = "failed"
            status = 1
            try:
                attempts = self._attempt()
                status = self._conclude(attempts) if attempts else 1
                is_stopped = attempts and attempts[-1].was_interrupted
                state = "stopped" if is_stopped else "failed" if status else "finished"
            except CommandError as error:
                self._say(f"error: {error}")
                status = error.exit_code
            except KeyboardInterrupt:
                state, status = "stopped", 128 + signal.SIGINT
            except SystemExit as ending:
                state, status = "stopped", int(ending.code or 1)
            finally:
                self._recorder.enter(state, status)
        return status

    def _attempt(self) -> list[Outcome]:
        job, options = self._job, self._options
        jobs = _after_copying(job, self._say) if options.sync else itertools.repeat(job)
        limits = supervision.Options(
            options.grace, options.lost_after, write=self._write, observe=self._observe
        )
        return restarts.run(
            jobs,
            options.max_restarts,
            limits,
            self._say,
            on_restart=lambda: self._recorder.enter("restarting"),
        )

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
        if self._printing_error:
            self._say(
                f"error: some of the job's output was not written: {self._printing_error.strerror}"
                f"\n  `pytorch-mpi logs {self._recorder.job.number}` may have it."
            )
        return made.status or int(bool(self._printing_error))

    def _observe(self, attempt: Outcome, phase: Phase) -> None:
        self._recorder.observe(attempt, phase)
        # As after `| head`. Ctrl-C also ends a `tee`, and the job is then stopping already.
        if self._has_lost_reader and phase == Phase.RUNNING:
            signal.raise_signal(signal.SIGTERM)
        if self._let_go and attempt.has_started:
            job = self._recorder.job
            with suppress(OSError):
                os.write(1, b"%d\n" % job.number)
            display.say(
                f"{job.title} has started. Watch it with `pytorch-mpi logs {job.number} --follow`, "
                f"and end it with `pytorch-mpi stop {job.number}`."
            )
            self._let_go()
            self._let_go = None

    def _write(self, chunk: Chunk) -> None:
        self._recorder.write(chunk)
        try:
            if not self._options.detach or chunk.rank is None:
                self._terminal.write(chunk)
        except BrokenPipeError:
            self._has_lost_reader = not self._options.detach
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                self._printing_error = error

    def _say(self, text: str) -> None:
        self._tell(display.signed(text))

    def _tell(self, text: str) -> None:
        self._recorder.write(Chunk(None, STDERR, os.fsencode(f"{text}\n")))
        display.write(text)

    def _lose_log(self, error: OSError) -> None:
        cause = f"the job's record and log cannot be written: {error}"
        remedy = "Check that your home folder is yours, and has room."
        if self._options.detach and not self._recorder.job.number:
            raise CommandError(cause, remedy)
        display.say(f"warning: {cause}\n  {remedy}")


def _after_copying(job: Job, say: Say) -> Iterator[Job]:
    """Yield it for each try, without the hosts that still lack their copy.

    Yield nothing if it cannot spare those at the start. The others are not copied to again, so that
    an edit does not slip into a running job.
    """
    lacking = job.hosts
    request = Request(shared=[*job.shared, *registry.find_shared()], for_job=True)
    for tries in itertools.count():
        results = file_commands.copy(lacking, request, say)
        lacking = [result.host for result in results if has_faults(result.findings)]
        left = [host for host in job.hosts if host not in lacking]
        findings = [finding for result in results for finding in result.findings]
        if lacking and not job.can_do_with(left):
            restarts.say_findings(findings, say)
            return
        news = (each for each in findings if tries == 0 or not has_faults([each]))
        restarts.say_findings(map(Finding.as_warning, news), say)
        yield replace(job, hosts=left, hosts_left_out=len(lacking), is_synced=True)


def _require_writable(file: Path) -> None:
    """Now, and not after a day's training."""
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(
            f"cannot write the report to {excerpt(str(file))}",
            "Name a file in a folder that exists, and that you may write to.",
        )
