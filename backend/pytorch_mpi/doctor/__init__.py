"""Checks this machine or a cluster: first what the nodes say of themselves, then a real job."""

import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytorch_mpi.doctor import gpu_trials, link_checks, node_checks, trial_jobs
from pytorch_mpi.errors import CommandError, InputError
from pytorch_mpi.findings import Finding, Report, has_faults
from pytorch_mpi.hosts import Host
from pytorch_mpi.launch import consistency, layout, mpirun, preparation, survey
from pytorch_mpi.launch.variables import python_path

_LEAST_SURVEY_SECONDS = 15


def examine(
    hosts: Sequence[Host],
    network_options: layout.NetworkOptions,
    timeout: float,
    variables: Mapping[str, str],
    *,
    gpu: bool = False,
) -> Report:
    """`timeout` and `variables` are for each trial job. The GPU's trials take two hosts."""
    preparation.require_single_launcher()
    report = Report()
    try:
        _examine(report, hosts[:2] if gpu else hosts, network_options, timeout, variables, gpu=gpu)
    except InputError:
        raise
    except CommandError as error:
        report.findings.append(Finding(socket.gethostname(), "launch", error.cause, error.remedy))
    return report


def _examine(
    report: Report,
    hosts: Sequence[Host],
    network_options: layout.NetworkOptions,
    timeout: float,
    variables: Mapping[str, str],
    *,
    gpu: bool,
) -> None:
    launcher = mpirun.find()
    # Hosts that need long for a job need longer to describe themselves too.
    seconds = max(_LEAST_SURVEY_SECONDS, timeout / 8)
    with survey.take(hosts, str(Path.cwd()), None, seconds) as cluster:
        report.findings += cluster.faults
        node_checks.check_mpirun(report, cluster.launcher, launcher)
        if not cluster.nodes:
            return
        # Two ranks on a lone machine, so that the all-reduce has something to do.
        ranks = dict.fromkeys(cluster.nodes, 1 if len(cluster.nodes) > 1 else 2)
        chosen = layout.make(cluster.launcher, ranks, network_options)
        report.findings += chosen.findings
        report.findings += consistency.compare_builds(cluster.launcher, cluster.nodes)
        report.findings += consistency.compare_packages(
            cluster.launcher, cluster.nodes, python_path(variables)
        )
        if secrets := preparation.explain_secrets(chosen, variables):
            report.observe(cluster.launcher.name, "variables", secrets)
        node_checks.check_all(report, chosen)
        if has_faults(report.findings):
            report.observe(cluster.launcher.name, "all-reduce", "not tried, because of the faults")
        else:
            if chosen.links:
                link_checks.check_all(report, chosen)
            trials = gpu_trials if gpu else trial_jobs
            trials.run_all(report, launcher, chosen, timeout, variables)
