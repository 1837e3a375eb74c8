"""One function for each command. Each returns the exit status."""

import itertools
import json
import os
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from pytorch_mpi import version
from pytorch_mpi.bench import options as bench_options
from pytorch_mpi.cli import display
from pytorch_mpi.cluster import protocol, variables
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.hosts import find as find_hosts
from pytorch_mpi.doctor import examine
from pytorch_mpi.errors import InputError, excerpt
from pytorch_mpi.findings import Finding, has_faults
from pytorch_mpi.jobs import preparation, program, report, restarts, signals, supervision
from pytorch_mpi.jobs.preparation import Job
from pytorch_mpi.planning import placement
from pytorch_mpi.planning.layout import NetworkOptions
from pytorch_mpi.sync.copying import Visit, copy


def run(options: Namespace) -> int:
    """Start a job through mpirun, and return its exit status."""
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    what = program.interpret(words, is_module=options.module)
    job = _job(what, find_hosts(options.hostfile), options.ranks, options)
    if (options.min_hosts or 0) > (usable := placement.count_usable(job.hosts) or 1):
        raise InputError(
            f"--min-hosts is {options.min_hosts}, and the job has only {usable}",
            "Lower it, or list more hosts.",
        )
    job = replace(job, min_hosts=options.min_hosts)
    if options.backend:
        given = {"PYTORCH_MPI_REPLACES": "nccl,gloo", "PYTORCH_MPI_BACKEND": "pytorch-mpi"}
        job = job.given_also(given)
    if options.dry_run:
        return _print_command(job)
    if options.report_json:
        _require_writable(options.report_json)
    if options.report or options.report_json:
        job = job.given_also({protocol.REPORT_VARIABLE: "1"})
    preparation.require_single_launcher()

    jobs = _after_copying(job) if options.sync else itertools.repeat(job)
    limits = supervision.Options(options.grace, options.lost_after)
    if not (attempts := restarts.run(jobs, options.max_restarts, limits, display.say)):
        return 1
    made = report.make(attempts[-1], job.variables, len(attempts) - 1)
    if options.report:
        display.print_job_report(made)
    try:
        if options.report_json:
            options.report_json.write_text(json.dumps(asdict(made), indent=2) + "\n")
    except OSError as error:
        display.say(f"error: the report was not written: {error}")
        return made.status or 1
    return made.status


def sync(options: Namespace) -> int:
    """Copy the current folder to the same path on the other hosts."""
    found = _require_hosts(options.hostfile, "pytorch-mpi sync --hostfile FILE")
    results = _copy(found, environment=options.environment, overwrite=options.overwrite)
    if not results:
        display.say("the only host is this machine, so there is nothing to copy")
    findings = [finding for result in results for finding in result.findings]
    restarts.say_findings(findings, display.say)
    return 1 if has_faults(findings) else 0


def hosts(options: Namespace) -> int:
    """Print the hosts of a host file, or of a Slurm or PBS job."""
    found = _require_hosts(options.hostfile, "pytorch-mpi hosts FILE")
    if options.json:
        print(json.dumps([{"host": host.name, "slots": host.slots} for host in found]))
        return 0
    for host in found:
        settings = {"slots": host.slots, "max_slots": host.max_slots, "port": host.port}
        print(host.login, *(f"{key}={n}" for key, n in settings.items() if n is not None))
    return 0


def doctor(options: Namespace) -> int:
    """Check this machine or a cluster, and name a remedy for each fault."""
    chosen = variables.choose(options.env)
    network_options = _network_options(options, chosen)
    found = find_hosts(options.hostfile)
    examined = examine(found, network_options, options.timeout, chosen, gpu=options.gpu)
    is_healthy = not has_faults(examined.findings)
    if options.json:
        parts = {key: part for key, part in asdict(examined).items() if key != "gpu" or options.gpu}
        print(json.dumps({"version": version.describe(), "healthy": is_healthy, **parts}, indent=2))
    else:
        display.print_doctors_report(examined)
    return 0 if is_healthy else 1


def bench(options: Namespace) -> int:
    """Measure collectives, on ranks that are started as `run` starts them."""
    found = find_hosts(options.hostfile)
    slots = sum(1 if host.slots is None else host.slots for host in found)
    what = program.own_module("pytorch_mpi.bench.__main__", bench_options.to_argv(options))
    ranks = options.ranks or (2 if slots < 2 else None)
    job = _job(what, found, ranks, options)
    if options.dry_run:
        return _print_command(job)
    for outcome in restarts.run(
        iter([job]), 0, supervision.Options(capture=options.json), display.say
    ):
        # mpirun mixes in whatever the hosts' shells print at login.
        for line in outcome.output:
            (sys.stdout if line.startswith(b'{"') else sys.stderr).buffer.write(line)
        return outcome.status
    return 1


def _require_hosts(file: Path | None, example: str) -> list[Host]:
    if found := find_hosts(file):
        return found
    raise InputError(
        "there is no host file, and this is no Slurm or PBS job", f"Name a file: {example}"
    )


def _network_options(options: Namespace, chosen: dict[str, str]) -> NetworkOptions:
    return NetworkOptions(options.network, options.transport, variables.set_the_route(chosen))


def _job(what: program.Program, found: list[Host], ranks: int | None, options: Namespace) -> Job:
    chosen = variables.choose(options.env)
    return Job(what, found, ranks, _network_options(options, chosen), chosen)


def _print_command(job: Job) -> int:
    with preparation.prepare(job, display.say) as launch:
        restarts.say_findings(launch.findings, display.say)
        if not launch.layout:
            return 1
        sys.stdout.buffer.write(os.fsencode(shlex.join(launch.command_line) + "\n"))
        return 0


def _copy(found: Sequence[Host], **options: bool) -> list[Visit]:
    # By an exception, so that what has been started is ended.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    exiting = signals.handling(numbers, lambda received, _: sys.exit(128 + received))
    with exiting, closing(display.ProgressLine()) as line:
        results = copy(found, line.update, **options)
    for result in results:
        for summary in result.summaries:
            display.say(f"{result.host.name}: {summary}")
    return results


def _after_copying(job: Job) -> Iterator[Job]:
    """Yield it for each try, without the hosts that still lack their copy.

    Yield nothing if it cannot spare those at the start. The others are not copied to again, so that
    an edit does not slip into a running job.
    """
    lacking = job.hosts
    for tries in itertools.count():
        results = _copy(lacking, for_job=True)
        lacking = [result.host for result in results if has_faults(result.findings)]
        left = [host for host in job.hosts if host not in lacking]
        findings = [finding for result in results for finding in result.findings]
        if lacking and not job.can_do_with(left):
            restarts.say_findings(findings, display.say)
            return
        news = (each for each in findings if tries == 0 or not has_faults([each]))
        restarts.say_findings(map(Finding.as_warning, news), display.say)
        yield replace(job, hosts=left, hosts_left_out=len(lacking), is_synced=True)


def _require_writable(file: Path) -> None:
    """Now, and not after a day's training."""
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(
            f"cannot write the report to {excerpt(str(file))}",
            "Name a file in a folder that exists, and that you may write to.",
        )
