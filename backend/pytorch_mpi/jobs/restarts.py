"""Launches a job, and again after each failure, on the hosts that answer then."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import Finding
from pytorch_mpi.jobs import outputs, preparation, signals, standard_input, supervision
from pytorch_mpi.jobs.preparation import Job, Say
from pytorch_mpi.jobs.supervision import Options, Outcome

# Long enough for a board to boot, or for someone to plug it in again.
_WAIT_MINUTES = 10
_RETRY_SECONDS = 2


def say_findings(findings: Iterable[Finding], say: Say) -> None:
    for finding in findings:
        say(f"{'error' if finding.severity == 'fault' else 'warning'}: {finding}")


def _launch(job: Job, options: Options, say: Say) -> Outcome | list[Finding]:
    """Return the findings if the job cannot start."""
    with preparation.prepare(job, say, has_agents=True) as launch:
        if not launch.layout:
            return launch.findings
        is_first = not options.earlier_jobs
        say_findings((each for each in launch.findings if is_first or each.check != "secrets"), say)
        layout = launch.layout
        watched = launch.settings if layout.launcher in layout.ranks else ()
        options = replace(options, mounts=launch.mounts)
        with outputs.noting(watched, job.outputs):
            return supervision.run(launch.command_line, launch.variables, layout, options, say)


# Between two attempts, there is no rank to pass a warning on to.
@signals.handling(signals.WARNINGS, lambda *_: None)
def run(
    jobs: Iterator[Job],
    max_restarts: int,
    options: Options,
    say: Say,
    launch: Callable[[Job, Options, Say], Outcome | list[Finding]] = _launch,
    now: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
    on_restart: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    """Each try takes the next of `jobs`, since more hosts may be ready by then."""
    attempts: list[Outcome] = []
    replay = standard_input.Replay()
    if max_restarts:
        options = replace(options, stdin=replay.for_attempt)
    written: set[str] = set()
    deadline, has_said_waiting = now(), False
    for job in jobs:
        counts = {"RESTART_COUNT": len(attempts), "MAX_RESTARTS": max_restarts}
        job = job.given_also({f"TORCHELASTIC_{name}": str(n) for name, n in counts.items()})
        ran_on = frozenset(node.name for last in attempts[-1:] for node in last.layout.ranks)
        job = replace(job, ran_on=ran_on, outputs=written)
        earlier = [attempt.job for attempt in attempts[-10:]]
        is_last_try = now() >= deadline
        try:
            ended = launch(job, replace(options, earlier_jobs=earlier), say)
        except CommandError as error:
            if is_last_try:
                raise
            ended = [Finding("", "launch", error.cause, error.remedy)]

        if isinstance(ended, list):
            if is_last_try:
                say_findings(ended, say)
                break
            if not has_said_waiting:
                faults = (each for each in ended if each.severity == "fault")
                causes = "; ".join(f"{each.host}: {each.cause}".lstrip(": ") for each in faults)
                say(f"waiting up to {_WAIT_MINUTES} minutes to restart, because of {causes}")
            has_said_waiting = True
            sleep(_RETRY_SECONDS)
            continue
        attempts.append(ended)
        is_stopped = ended.was_interrupted or ended.status - 128 in signals.WARNINGS
        if ended.status == 0 or is_stopped or len(attempts) > max_restarts:
            break
        if not replay.is_possible:
            say(
                "error: the job cannot be restarted, since it has read over "
                f"{standard_input.MAX_KEPT_BYTES >> 20} MiB from a pipe\n"
                "  Give it its standard input from a file, as with `< FILE`."
            )
            break
        say(f"the job failed with status {ended.status}; restart {len(attempts)}/{max_restarts}")
        on_restart()
        sleep(ended.seconds_until_gone)
        deadline, has_said_waiting = now() + 60 * _WAIT_MINUTES, False
    return attempts
