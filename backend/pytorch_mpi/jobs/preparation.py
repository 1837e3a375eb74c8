"""Takes `pytorch-mpi run` from a list of hosts to mpirun's command line."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi import mpirun
from pytorch_mpi.agent import packages, probes
from pytorch_mpi.cluster import variables
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.node import Node
from pytorch_mpi.errors import InputError
from pytorch_mpi.findings import Finding, has_faults, sanitize
from pytorch_mpi.jobs import consistency, file_checks, survey, trials
from pytorch_mpi.jobs.program import Program
from pytorch_mpi.planning import command_line, placement
from pytorch_mpi.planning.layout import Layout, NetworkOptions
from pytorch_mpi.settings import MIXED_HOSTS
from pytorch_mpi.share import checks as share_checks
from pytorch_mpi.share.checks import Mount

_SURVEY_SECONDS = 60
# The other hosts idle meanwhile.
_SURVEY_SECONDS_IF_HOSTS_MAY_LACK = 20

Say = Callable[[str], None]


@dataclass(frozen=True)
class Job:
    program: Program
    hosts: Sequence[Host]
    ranks: int | None
    network_options: NetworkOptions
    # What every rank gets.
    variables: Mapping[str, str]
    # Those among them that are no secrets, and so stand in the line that --dry-run prints.
    given: frozenset[str] = frozenset()
    # None if the job needs them all.
    min_hosts: int | None = None
    # How many the user has listed besides.
    hosts_left_out: int = 0
    # Whether the user has asked for the same files everywhere.
    is_synced: bool = False
    # The launcher's folders that all hosts are to see.
    shared: Sequence[str] = ()
    stdin_rank: int = 0
    # For a restart, the hosts that ran the last attempt, and the files that attempts have written.
    ran_on: frozenset[str] = frozenset()
    outputs: set[str] = field(default_factory=set)
    # Gets the layout and the variables, and returns further ones. Only agents pass those on.
    plan: Callable[[Layout, Mapping[str, str]], Mapping[str, str]] = lambda *_: {}

    def given_also(self, more: Mapping[str, str]) -> "Job":
        return replace(self, variables={**self.variables, **more}, given=self.given.union(more))

    def can_do_with(self, hosts: Iterable[Host]) -> bool:
        """Whether it may run without the others."""
        return self.min_hosts is not None and placement.count_usable(hosts) >= self.min_hosts


class Launch(NamedTuple):
    findings: list[Finding]
    # The rest is missing if a fault among the findings stops the job.
    layout: Layout | None = None
    command_line: Sequence[str] = ()
    variables: Mapping[str, str] = {}
    # The settings files that were compared.
    settings: Sequence[str] = ()
    mounts: Sequence[Mount] = ()


@contextmanager
def prepare(job: Job, say: Say = lambda _: None, *, has_agents: bool = False) -> Iterator[Launch]:
    """The launch is good until the block ends. Without agents, its line names the variables."""
    require_single_launcher()
    launcher = mpirun.find()
    seconds = _SURVEY_SECONDS_IF_HOSTS_MAY_LACK if job.min_hosts else _SURVEY_SECONDS
    with survey.take(job.hosts, job.program.script, seconds) as cluster:
        launch = Launch(cluster.faults)
        while not cluster.faults or job.can_do_with(node.host for node in cluster.nodes):
            launch = _lay_out(job, cluster, launcher, say, has_agents)
            if launch.layout or not (fewer := _without_worst(cluster, launch.findings)):
                break
            cluster = fewer
        yield launch


def _without_worst(cluster: survey.Survey, findings: Sequence[Finding]) -> survey.Survey | None:
    """A host may answer ssh, and still lack the job's network or its files."""
    faults = [each for each in findings if each.severity == "fault"]
    [(worst, _)] = Counter(each.host for each in faults).most_common(1)
    nodes = [node for node in cluster.nodes if node.name != worst]
    if len(nodes) == len(cluster.nodes):
        return None
    for node in set(cluster.nodes).difference(nodes):
        node.connection.send(probes.leave())
    reason = next(each for each in faults if each.host == worst)
    return replace(cluster, nodes=nodes, faults=[*cluster.faults, reason])


def _lay_out(
    job: Job, cluster: survey.Survey, launcher: mpirun.Mpirun, say: Say, has_agents: bool
) -> Launch:
    nodes, ranks = cluster.nodes, job.ranks
    hosts, gpus = [node.host for node in nodes], [node.machine.gpus for node in nodes]
    if ranks and (cluster.faults or job.hosts_left_out):
        ranks = placement.ranks_left(hosts, gpus, ranks, len(job.hosts) + job.hosts_left_out)
    counts = placement.place(hosts, gpus, ranks)
    busy = {node: count for node, count in zip(nodes, counts, strict=True) if count}
    if job.stdin_rank >= sum(counts):
        raise InputError(
            f"--stdin names rank {job.stdin_rank}, and the job's last is {sum(counts) - 1}",
            "Ranks count from 0.",
        )
    chosen = trials.lay_out(cluster.launcher, busy, job.network_options)
    absent = [replace(f, cause=f"the job runs without it, since {f.cause}") for f in cluster.faults]
    # Boards of different kinds have different builds, and may still train together.
    builds = consistency.compare_builds(cluster.launcher, chosen.nodes)
    findings = [*chosen.findings, *map(Finding.as_warning, [*absent, *builds])]
    python_path = variables.python_path(job.variables)
    findings += consistency.compare_packages(cluster.launcher, list(busy), python_path)
    on_working = file_checks.saying_who_reads(say)
    others = [node for node in busy if node is not cluster.launcher]
    of_sharing, mounts = share_checks.examine(others, job.shared, on_working)
    findings += of_sharing
    settings: list[str] = []
    if job.program.needs_folder:
        of_files, settings = _compare_files(
            job, cluster.launcher, list(busy), python_path, on_working
        )
        findings += of_files
    if has_faults(findings):
        return Launch(findings)
    if len({node.machine.is_jetson for node in busy}) > 1:
        job = job.given_also({MIXED_HOSTS: "1"})
    if cause := explain_secrets(chosen, job.variables):
        findings.append(Finding(cluster.launcher.name, "secrets", cause, "", "warning"))
    exports = []
    if not has_agents:
        names = filter(variables.is_plain_name, job.variables)
        exports = [f"{n}={job.variables[n]}" if n in job.given else n for n in names]
        findings += _values_left_out(job, cluster.launcher)
    words = command_line.for_ranks(
        launcher, chosen, job.program.command, os.environ, exports, job.stdin_rank
    )
    planned = {**job.variables, **job.plan(chosen, job.variables)}
    return Launch(findings, chosen, words, planned, settings, mounts)


def explain_secrets(chosen: Layout, sent: Mapping[str, str]) -> str | None:
    names = variables.secrets_kept_back(sent)
    if not names or all(node is chosen.launcher for node in chosen.ranks):
        return None
    listed = ", ".join(map(sanitize, names))
    return f"the other hosts do not get these secrets unless -x names them: {listed}"


def _values_left_out(job: Job, launcher: Node) -> Iterator[Finding]:
    names = [n for n, v in job.variables.items() if n not in job.given and os.environ.get(n) != v]
    if names:
        cause = f"the line does not hold the value that -x has given to {', '.join(names)}"
        remedy = "Export each before you run the line."
        yield Finding(launcher.name, "variables", cause, remedy, "warning")


def _compare_files(
    job: Job,
    launcher: Node,
    nodes: Sequence[Node],
    python_path: Sequence[str],
    on_working: Callable[[Node], None],
) -> tuple[list[Finding], list[str]]:
    """Also return the settings files."""

    def is_shared(path: str) -> bool:
        return share_checks.is_shared(os.path.normpath(Path.cwd() / path), job.shared)

    found = list(file_checks.find_missing(nodes, str(Path.cwd()), job.program.script, is_shared))
    if found or all(node is launcher for node in nodes):
        remedy = "It is ignored or outside this folder, so --sync has not sent it. Copy it there."
        return [replace(each, remedy=remedy) if job.is_synced else each for each in found], []
    search_path = packages.find_search_path(python_path)

    def compare_with(model: Node) -> tuple[list[Finding], list[str]]:
        others = [node for node in nodes if node is not model]
        made = file_checks.compare(
            model,
            others,
            job.program,
            search_path,
            on_working,
            lambda name: name in job.outputs or is_shared(name),
        )
        reports = (file_checks.report(model, *host, job.is_synced) for host in made.hosts.items())
        return [finding for report in reports for finding in report], made.settings

    found, settings = compare_with(launcher)
    # An edit on a launcher that has no rank leaves the job with the version that it has run so far.
    earlier = [node for node in nodes if node.name in job.ran_on]
    if has_faults(found) and earlier and launcher not in nodes:
        among_hosts, _ = compare_with(earlier[0])
        if len(_hosts_at_fault(among_hosts)) < len(_hosts_at_fault(found)):
            cause = f"its files have changed, and the job keeps to {earlier[0].name}'s version"
            found = [Finding(launcher.name, "files", cause, "", "warning"), *among_hosts]
    return found, settings


def _hosts_at_fault(findings: Sequence[Finding]) -> set[str]:
    return {each.host for each in findings if each.severity == "fault"}


def require_single_launcher() -> None:
    if "OMPI_COMM_WORLD_SIZE" in os.environ or os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise InputError(
            "pytorch-mpi starts the ranks itself, but mpirun or srun has started it",
            "Leave mpirun or srun out of the command.",
        )
