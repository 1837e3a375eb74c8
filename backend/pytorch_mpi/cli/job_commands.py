"""The commands that list, read and stop jobs."""

import json
import time
from argparse import Namespace
from dataclasses import asdict

from pytorch_mpi.cli import display
from pytorch_mpi.cli.terminal import Terminal
from pytorch_mpi.errors import InputError
from pytorch_mpi.history import log, registry
from pytorch_mpi.jobs.printing import STDOUT
from pytorch_mpi.jobs.supervision import explain_stop

_POLLING_SECONDS = 0.2


def jobs(options: Namespace) -> int:
    """List the jobs that you have started here, or show each rank of one."""
    if options.job is not None:
        job = registry.find(options.job)
        print(json.dumps(asdict(job), indent=2) if options.json else display.format_job(job))
    elif options.json:
        print(json.dumps(list(map(asdict, registry.list_all())), indent=2))
    elif found := registry.list_all():
        print(display.format_jobs(found))
    else:
        display.say("you have started no job here")
    return 0


def logs(options: Namespace) -> int:
    """Print a job's output."""
    job = registry.find(options.job)
    reader = log.Reader(registry.folder_of(job.number), options.rank)
    terminal = Terminal(is_tagged=options.rank is None)
    has_printed = False
    while True:
        # Asked first, so that the last reading is of all that the job has written.
        goes_on = options.follow and registry.is_running(job.number)
        for chunk in reader.read_new():
            terminal.write(chunk._replace(stream=STDOUT))
            has_printed = True
        # An earlier attempt may have had more ranks.
        if not has_printed and job.ranks and (options.rank or 0) >= len(job.ranks):
            raise InputError(
                f"{job.title} has no rank {options.rank}",
                f"Name one from 0 to {len(job.ranks) - 1}.",
            )
        if not goes_on:
            return 0
        time.sleep(_POLLING_SECONDS)


def stop(options: Namespace) -> int:
    """End a job, whose ranks get the time of its --grace to save."""
    job = registry.find(options.job)
    if not job.is_active:
        display.say(f"{job.title} has already ended: {display.format_state(job)}")
        return 0
    registry.request_stop(job)
    display.say(f"stopping {job.title}; ranks that handle SIGTERM may save first")
    while registry.is_running(job.number):
        time.sleep(_POLLING_SECONDS)
    ended = registry.load(job.number)
    display.say(f"{job.title} has ended: {display.format_state(ended)}")
    statuses = {rank.rank: rank.status for rank in ended.ranks}
    if ended.state == "stopped" and (warning := explain_stop(statuses, ended.status)):
        display.say(warning)
    if ended.was_out_of_time:
        display.say("warning: its ranks had not ended in time\n  Start it with a longer --grace.")
    return 0
