"""What `run` and `serve` do with a job once they have described it."""

import errno
import itertools
import os
import signal
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pytorch_mpi.cli import detaching, display, file_commands
from pytorch_mpi.cli.terminal import Terminal
from pytorch_mpi.cluster import protocol, variables
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import Finding, has_faults
from pytorch_mpi.history import recorder, registry
from pytorch_mpi.jobs import preparation, restarts, signals, supervision
from pytorch_mpi.jobs.preparation import Job, Say
from pytorch_mpi.jobs.printing import STDERR, Chunk
from pytorch_mpi.jobs.supervision import Outcome
from pytorch_mpi.jobs.supervisor import Phase
from pytorch_mpi.sync.copying import Request


class Run(ABC):
    """Joins a job to its record, its log and the terminal."""

    def __init__(self, job: Job, options: Namespace) -> None:
        """With --detach, this returns only in the background."""
        preparation.require_single_launcher()
        self._let_go = detaching.fork() if options.detach else None
        self._job, self._options = job.given_also({protocol.REPORT_VARIABLE: "1"}), options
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

    @abstractmethod
    def _tries(self) -> Iterator[Job]:
        """Yield the job for each try to start it."""

    @abstractmethod
    def _is_up(self, attempt: Outcome) -> bool:
        """Whether a detached command may return."""

    @abstractmethod
    def _show(self, chunk: Chunk) -> None: ...

    def _attempt(self) -> list[Outcome]:
        options = self._options
        limits = supervision.Options(
            options.grace, options.lost_after, write=self._write, observe=self._observe
        )
        return restarts.run(
            self._tries(),
            options.max_restarts,
            limits,
            self._say,
            on_restart=lambda: self._recorder.enter("restarting"),
        )

    def _conclude(self, attempts: Sequence[Outcome]) -> int:
        if self._printing_error:
            self._say(
                f"error: some of the job's output was not written: {self._printing_error.strerror}"
                f"\n  `pytorch-mpi logs {self._recorder.job.number}` may have it."
            )
        return attempts[-1].status or int(bool(self._printing_error))

    def _observe(self, attempt: Outcome, phase: Phase) -> None:
        self._recorder.observe(attempt, phase)
        # As after `| head`. Ctrl-C also ends a `tee`, and the job is then stopping already.
        if self._has_lost_reader and phase == Phase.RUNNING:
            signal.raise_signal(signal.SIGTERM)
        if self._let_go and self._is_up(attempt):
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
            self._show(chunk)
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


def after_copying(job: Job, request: Request, say: Say) -> Iterator[Job]:
    """Yield it for each try, without the hosts that still lack their copy.

    Yield nothing if it cannot spare those at the start. The others are not copied to again, so that
    an edit does not slip into a running job.
    """
    lacking = job.hosts
    request = request._replace(shared=[*job.shared, *registry.find_shared()], for_job=True)
    for tries in itertools.count():
        results = file_commands.copy(lacking, request, say) if lacking or not tries else []
        lacking = [result.host for result in results if has_faults(result.findings)]
        left = [host for host in job.hosts if host not in lacking]
        findings = [finding for result in results for finding in result.findings]
        if lacking and not job.can_do_with(left):
            restarts.say_findings(findings, say)
            return
        news = (each for each in findings if tries == 0 or not has_faults([each]))
        restarts.say_findings(map(Finding.as_warning, news), say)
        yield replace(job, hosts=left, hosts_left_out=len(lacking), is_synced=True)
