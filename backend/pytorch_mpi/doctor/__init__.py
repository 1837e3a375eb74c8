"""Checks this machine or a cluster: first what the nodes say of themselves, then a real job."""

import socket
from collections.abc import Mapping, Sequence

from pytorch_mpi import mpirun
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.variables import python_path
from pytorch_mpi.doctor import gpu_trials, link_checks, node_checks, trial_jobs
from pytorch_mpi.errors import CommandError, InputError
from pytorch_mpi.findings import Report, has_faults
from pytorch_mpi.jobs import consistency, preparation, survey, trials
from pytorch_mpi.planning.layout import NetworkOptions

_LEAST_SURVEY_SECONDS = 15


def examine(
    hosts: Sequence[Host],
    options: NetworkOptions,
    timeout: float,
    variables: Mapping[str, str],
    *,
    gpu: bool = False,
) -> Report:
    """`timeout` and `variables` are for each trial job. The GPU's trials take two hosts."""
    preparation.require_single_launcher()
    report = Report()
    # Hosts that need long for a job need longer to describe themselves too.
    seconds = max(_LEAST_SURVEY_SECONDS, timeout / 8)
    try:
        launcher = mpirun.find()
        with survey.take(hosts[:2] if gpu else hosts, None, seconds) as cluster:
            report.findings += cluster.faults
            node_checks.check_mpirun(report, cluster.launcher, launcher)
            if cluster.nodes:
                # Two ranks on a lone machine, so that the all-reduce has something to do.
                ranks = dict.fromkeys(cluster.nodes, 1 if len(cluster.nodes) > 1 else 2)
                layout = trials.lay_out(cluster.launcher, ranks, options)
                _check(report, trial_jobs.Setup(launcher, layout, timeout, variables), gpu=gpu)
    except InputError:
        raise
    except CommandError as error:
        report.fault(socket.gethostname(), "launch", error.cause, error.remedy)
    return report


def _check(report: Report, setup: trial_jobs.Setup, *, gpu: bool) -> None:
    layout, launcher, nodes = setup.layout, setup.layout.launcher, list(setup.layout.ranks)
    report.findings += [*layout.findings, *consistency.compare_builds(launcher, nodes)]
    report.findings += consistency.compare_packages(launcher, nodes, python_path(setup.variables))
    if secrets := preparation.explain_secrets(layout, setup.variables):
        report.observe(launcher.name, "variables", secrets)
    node_checks.check_all(report, layout)
    if has_faults(report.findings):
        report.observe(launcher.name, "all-reduce", "not tried, because of the faults")
        return
    if layout.links:
        link_checks.check_all(report, layout)
    (gpu_trials if gpu else trial_jobs).run_all(report, setup)
