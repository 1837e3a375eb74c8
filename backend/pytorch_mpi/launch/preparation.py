"""Takes `pytorch-mpi run` from a list of hosts to mpirun's command line."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.errors import InputError
from pytorch_mpi.findings import Finding, has_faults
from pytorch_mpi.hosts import Host
from pytorch_mpi.launch import consistency, layout, mpirun, own_files, placement, survey
from pytorch_mpi.launch.layout import Layout
from pytorch_mpi.launch.program import Program

_SURVEY_SECONDS = 60
# The other hosts idle meanwhile.
_SURVEY_SECONDS_IF_HOSTS_MAY_LACK = 20


@dataclass(frozen=True)
class Job:
    program: Program
    hosts: Sequence[Host]
    ranks: int | None
    network_options: layout.NetworkOptions
    # What every rank gets.
    variables: Mapping[str, str]
    # Those among them that are no secrets, and so stand in mpirun's command line.
    given: frozenset[str] = frozenset()
    # None if the job needs them all.
    min_hosts: int | None = None
    # How many the user has listed besides.
    hosts_left_out: int = 0
    # Whether the user has asked for the same files everywhere.
    is_synced: bool = False

    def given_also(self, more: Mapping[str, str]) -> "Job":
        return replace(self, variables={**self.variables, **more}, given=self.given.union(more))


class Launch(NamedTuple):
    findings: list[Finding]
    # These two are missing if a fault among the findings stops the job.
    layout: Layout | None = None
    command_line: Sequence[str] = ()


@contextmanager
def prepare(job: Job) -> Iterator[Launch]:
    """The launch is good until the block ends."""
    require_single_launcher()
    launcher = mpirun.find()
    folder = str(Path.cwd())
    seconds = _SURVEY_SECONDS_IF_HOSTS_MAY_LACK if job.min_hosts else _SURVEY_SECONDS
    with survey.take(job.hosts, folder, job.program.script, seconds) as cluster:
        launch = Launch(cluster.faults)
        while not cluster.faults or _has_enough_hosts(job, cluster):
            launch = _lay_out(job, cluster, launcher, folder)
            if launch.layout or not (fewer := _without_worst(cluster, launch.findings)):
                break
            cluster = fewer
        yield launch


def _has_enough_hosts(job: Job, cluster: survey.Survey) -> bool:
    usable = placement.count_usable(node.host for node in cluster.nodes)
    return job.min_hosts is not None and usable >= job.min_hosts


def _without_worst(cluster: survey.Survey, findings: Sequence[Finding]) -> survey.Survey | None:
    """A host may answer ssh, and still lack the job's network or its files."""
    faults = [each for each in findings if each.severity == "fault"]
    [(worst, _)] = Counter(each.host for each in faults).most_common(1)
    nodes = [node for node in cluster.nodes if node.name != worst]
    if len(nodes) == len(cluster.nodes):
        return None
    reason = next(each for each in faults if each.host == worst)
    return replace(cluster, nodes=nodes, faults=[*cluster.faults, reason])


def _lay_out(job: Job, cluster: survey.Survey, launcher: mpirun.Mpirun, folder: str) -> Launch:
    nodes, ranks = cluster.nodes, job.ranks
    hosts, gpus = [node.host for node in nodes], [node.machine.gpus for node in nodes]
    if ranks and (cluster.faults or job.hosts_left_out):
        ranks = placement.ranks_left(hosts, gpus, ranks, len(job.hosts) + job.hosts_left_out)
    counts = placement.place(hosts, gpus, ranks)
    busy = {node: count for node, count in zip(nodes, counts, strict=True) if count}
    chosen = layout.make(cluster.launcher, busy, job.network_options)
    absent = [replace(f, cause=f"the job runs without it, since {f.cause}") for f in cluster.faults]
    # Boards of different kinds have different builds, and may still train together.
    builds = consistency.compare_builds(cluster.launcher, chosen.nodes)
    findings = [*chosen.findings, *map(Finding.as_warning, [*absent, *builds])]
    if job.program.needs_folder:
        findings += _compare_files(job, cluster.launcher, list(busy), folder)
    if has_faults(findings):
        return Launch(findings)
    exports = [f"{n}={value}" if n in job.given else n for n, value in job.variables.items()]
    exports = agree_on_nccl([node.machine.is_jetson for node in busy], exports)
    words = mpirun.command_line(launcher, chosen, job.program.command, exports)
    return Launch(findings, chosen, words)


def _compare_files(
    job: Job, launcher: survey.Node, nodes: Sequence[survey.Node], folder: str
) -> list[Finding]:
    found = list(consistency.compare_files(launcher, nodes, folder, job.program.script))
    of_settings: list[Finding] = []
    if not has_faults(found) and any(node is not launcher for node in nodes):
        files = own_files.find(job.program.command, job.program.script)
        for node, stale in consistency.find_stale(launcher, nodes, files).items():
            if code := [file for file in stale if not own_files.is_settings(file)]:
                found.append(consistency.report_stale(launcher, node, code))
            # These stay warnings, since such a file may be one that the job writes.
            if settings := list(filter(own_files.is_settings, stale)):
                of_settings.append(consistency.report_stale(launcher, node, settings))
    if not job.is_synced:
        return found + of_settings
    remedy = (
        "It is ignored, outside this folder, newer there or edited since the sync. Use "
        "`pytorch-mpi sync --overwrite`, copy it yourself, or leave out --sync."
    )
    return [replace(each, severity="fault", remedy=remedy) for each in found] + of_settings


def agree_on_nccl(are_jetsons: Sequence[bool], exports: list[str]) -> list[str]:
    """Otherwise only the Jetsons would replace NCCL, and each kind would wait for the other."""
    name = "PYTORCH_MPI_REPLACES"
    is_chosen = any(export.partition("=")[0] == name for export in exports)
    return exports if is_chosen or len(set(are_jetsons)) < 2 else [*exports, f"{name}=nccl"]


def require_single_launcher() -> None:
    if "OMPI_COMM_WORLD_SIZE" in os.environ or os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise InputError(
            "pytorch-mpi starts the ranks itself, but mpirun or srun has started it",
            "Leave mpirun or srun out of the command.",
        )
