"""The commands that copy files to the hosts, and back."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing

from pytorch_mpi.cli import display
from pytorch_mpi.cluster import hosts
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.findings import has_faults
from pytorch_mpi.history import registry
from pytorch_mpi.jobs import restarts, signals
from pytorch_mpi.jobs.preparation import Say
from pytorch_mpi.sync import collecting, copying
from pytorch_mpi.sync.visits import Progress, Visit


def sync(options: Namespace) -> int:
    """Copy the current folder, other paths or a model to the same place on the other hosts."""
    found = hosts.require(options.hostfile, "pytorch-mpi sync --hostfile FILE")
    request = copying.Request(
        options.paths,
        options.model,
        registry.find_shared(),
        environment=options.environment,
        overwrite=options.overwrite,
    )
    status = _conclude(copy(found, request, display.say))
    if options.model and status == 0 and "HF_HUB_OFFLINE" not in os.environ:
        display.say("export HF_HUB_OFFLINE=1, so that no host waits for the hub before it loads")
    return status


def collect(options: Namespace) -> int:
    """Bring files or folders from the other hosts to the same place on this one."""
    found = hosts.require(options.hostfile, "pytorch-mpi collect --hostfile FILE PATH")
    shares = collecting.Shares(registry.find_shared(), registry.find_formerly_shared())
    return _conclude(
        _visit(lambda show: collecting.collect(found, options.paths, shares, show), display.say)
    )


def copy(found: Sequence[Host], request: copying.Request, say: Say) -> list[Visit]:
    return _visit(lambda show: copying.copy(found, request, show, say), say)


def _visit(work: Callable[[Progress], list[Visit]], say: Say) -> list[Visit]:
    with signals.exiting(), closing(display.ProgressLine()) as line:
        visits = work(line.update)
    for visit in visits:
        for summary in visit.summaries:
            say(f"{visit.host.name}: {summary}")
    return visits


def _conclude(visits: Sequence[Visit]) -> int:
    if not visits:
        display.say("the only host is this machine, so there is nothing to copy")
    findings = [finding for visit in visits for finding in visit.findings]
    restarts.say_findings(findings, display.say)
    return 1 if has_faults(findings) else 0
