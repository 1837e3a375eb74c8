"""The commands that look at a cluster. Like all others, each returns the exit status."""

import json
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict

from pytorch_mpi import version
from pytorch_mpi.bench import options as bench_options
from pytorch_mpi.cli import display, running
from pytorch_mpi.cli.terminal import Terminal
from pytorch_mpi.cluster import variables
from pytorch_mpi.cluster.hosts import find as find_hosts
from pytorch_mpi.cluster.hosts import require as require_hosts
from pytorch_mpi.doctor import examine
from pytorch_mpi.findings import has_faults
from pytorch_mpi.jobs import program, restarts, supervision
from pytorch_mpi.jobs.printing import Chunk


def hosts(options: Namespace) -> int:
    """Print the hosts of a host file, or of a Slurm or PBS job."""
    found = require_hosts(options.hostfile, "pytorch-mpi hosts FILE")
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
    network_options = running.network_options(options, chosen)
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
    job = running.make_job(what, found, ranks, options)
    if options.dry_run:
        return running.print_command(job)
    terminal = Terminal(is_tagged=False)

    def write(chunk: Chunk) -> None:
        with suppress(OSError):
            terminal.write(chunk)

    limits = supervision.Options(capture=options.json, write=write)
    for outcome in restarts.run(iter([job]), 0, limits, display.say):
        # mpirun and the libraries print too.
        for line in outcome.output:
            (sys.stdout if line.startswith(b'{"') else sys.stderr).buffer.write(line)
        return outcome.status
    return 1
