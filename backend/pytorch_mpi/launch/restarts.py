"""Launches a job, and again after each failure, on the hosts that answer then."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import Finding
from pytorch_mpi.launch import outputs, preparation, signals, standard_input, supervision
from pytorch_mpi.launch.layout import Layout
from pytorch_mpi.launch.preparation import Job, Say

# Long enough for a board to boot, or for someone to plug it in again.
_WAIT_MINUTES = 10
_RETRY_SECONDS = 2


class Result(NamedTuple):
    status: int
    restarts: int = 0
    # Of the last attempt, if there was one.
    layout: Layout | None = None
    output: Iterable[bytes] = ()


@signals.surviving_warnings()
def run(jobs: Iterator[Job], max_restarts: int, options: supervision.Options, say: Say) -> Result:
    """Each try takes the next of `jobs`, since more hosts may be ready by then."""
    result = Result(1)
    replay = standard_input.Replay(0 if max_restarts else None)
    written: set[str] = set()
    for restarts in range(max_restarts + 1):
        counts = {"TORCHELASTIC_RESTART_COUNT": restarts, "TORCHELASTIC_MAX_RESTARTS": max_restarts}
        deadline = time.monotonic() + 60 * _WAIT_MINUTES * bool(restarts)
        given = {name: str(n) for name, n in counts.items()}
        ran_on = (
            frozenset(node.name for node in result.layout.ranks) if result.layout else frozenset()
        )
        tries = (
            replace(job.given_also(given), ran_on=ran_on, outputs=frozenset(written))
            for job in jobs
        )
        with replay.for_attempt() as stdin:
            ended = _attempt(tries, written, replace(options, stdin=stdin), say, deadline)
        if ended is None:
            break
        layout, outcome = ended
        result = Result(outcome.status, restarts, layout, outcome.output)
        is_stopped = outcome.was_interrupted or outcome.status - 128 in signals.WARNINGS
        if outcome.status == 0 or is_stopped or restarts == max_restarts:
            break
        if not replay.is_possible:
            say(
                "error: the job cannot be restarted, since it has read over "
                f"{standard_input.MAX_KEPT_BYTES >> 20} MiB from a pipe\n"
                "  Give it its standard input from a file, as with `< FILE`."
            )
            break
        say(f"the job failed with status {outcome.status}; restart {restarts + 1}/{max_restarts}")
        options = replace(options, earlier_jobs=[*options.earlier_jobs[-9:], outcome.job])
        time.sleep(max(0, outcome.all_gone_at - time.monotonic()))
    return result


def say_findings(findings: Iterable[Finding], say: Say) -> None:
    for finding in findings:
        say(f"{'error' if finding.severity == 'fault' else 'warning'}: {finding}")


def _attempt(
    jobs: Iterator[Job],
    written: set[str],
    options: supervision.Options,
    say: Say,
    deadline: float,
) -> tuple[Layout, supervision.Outcome] | None:
    """Until the deadline, it tries again if the job cannot start. It adds to `written`."""
    for tries, job in enumerate(jobs):
        is_last_try, problem = time.monotonic() >= deadline, ""
        with ExitStack() as stack:
            try:
                launch = stack.enter_context(preparation.prepare(job, say, has_agents=True))
                if launch.layout or is_last_try:
                    is_first = not options.earlier_jobs
                    news = (each for each in launch.findings if is_first or each.check != "secrets")
                    say_findings(news, say)
                if launch.layout:
                    if launch.layout.launcher in launch.layout.ranks:
                        stack.enter_context(outputs.noting(launch.settings, written))
                    outcome = supervision.run(
                        launch.command_line, launch.variables, launch.layout, options, say
                    )
                    return launch.layout, outcome
                faults = (each for each in launch.findings if each.severity == "fault")
                problem = "; ".join(f"{each.host}: {each.cause}" for each in faults)
            except CommandError as error:
                if is_last_try:
                    raise
                problem = error.cause
        if is_last_try:
            break
        if tries == 0:
            say(f"waiting up to {_WAIT_MINUTES} minutes to restart, because of {problem}")
        time.sleep(_RETRY_SECONDS)
    return None
