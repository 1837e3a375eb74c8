"""`doctor --gpu`: runs a job for each device path and wait mode, and chooses among them."""

import itertools
from dataclasses import replace

from pytorch_mpi.doctor import trial_jobs
from pytorch_mpi.doctor.trial_jobs import Trial
from pytorch_mpi.findings import Finding, GpuReport, GpuTrial, Report, has_faults, sanitize

_PATH, _WAIT = "PYTORCH_MPI_DEVICE_PATH", "PYTORCH_MPI_DEVICE_WAIT"
_DEFAULT = ("staged", "host")
# Smaller differences are noise.
_MARGIN = 1.1
_ALL_REDUCE, _BROADCAST = "all-reduce of 25 MiB", "broadcast of 25 MiB"


def run_all(report: Report, setup: trial_jobs.Setup) -> None:
    layout, chosen = setup.layout, setup.variables
    in_use = (chosen.get(_PATH) or "staged", chosen.get(_WAIT) or "host")
    trials: list[GpuTrial] = []
    for path, wait in itertools.product(("staged", "direct"), ("host", "stream")):
        if trials and trials[-1].result == "unavailable" and trials[-1].device_path == path:
            trials.append(replace(trials[-1], device_wait=wait))
            continue
        job = trial_jobs.run(setup, {_PATH: path, _WAIT: wait}, "gpu_probe", "milliseconds")
        if not trials:
            if not _has_gpus(report, job):
                return
            gloo = job.ranks[0][1].get("gloo")
            if error := job.ranks[0][1].get("gloo_error"):
                report.observe(layout.launcher.name, "Gloo", f"failed ({sanitize(error)})")
        trials.append(_summarize(path, wait, job))
    report.gpu = GpuReport(trials, gloo, choose_settings(trials))
    for trial in trials:
        if finding := judge(layout.launcher.name, trial, in_use):
            report.findings.append(finding)


def _has_gpus(report: Report, job: Trial) -> bool:
    """Also notes what the ranks have loaded. A later failure belongs to the trial."""
    for host, facts in job.ranks:
        start_up = {key: value for key, value in facts.items() if key != "error"}
        trial_jobs.judge_ranks(report, [(host, start_up if "ready" in facts else facts)])
        if "ready" in facts and "gpu" not in facts and not has_faults(report.findings):
            remedy = "Run `pytorch-mpi doctor` without --gpu, or on hosts that have one."
            report.fault(host, "GPU", "PyTorch finds no GPU", remedy)
    return not has_faults(report.findings)


def _summarize(path: str, wait: str, job: Trial) -> GpuTrial:
    ranks = [facts for _, facts in job.ranks]
    passed = min(facts.get("passed", 0) for facts in ranks)
    if job.failure is None:
        return GpuTrial(path, wait, "passed", passed, milliseconds=ranks[0]["milliseconds"])
    failed = next((facts for facts in ranks if "error" in facts), ranks[0])
    error = sanitize(failed.get("error", job.failure))
    if "cannot use CUDA memory" in error:
        return GpuTrial(path, wait, "unavailable", 0, error="this MPI is not CUDA-aware here")
    return GpuTrial(path, wait, "failed", passed, failed.get("case"), error)


def judge(host: str, trial: GpuTrial, in_use: tuple[str, str]) -> Finding | None:
    """A failure is a fault only with the defaults, or with what the user has asked for."""
    settings = (trial.device_path, trial.device_wait)
    is_fault = settings in (_DEFAULT, in_use)
    if trial.result == "passed" or (trial.result == "unavailable" and not is_fault):
        return None
    where = f' in the case "{trial.failed_case}"' if trial.failed_case else ""
    cause = f"{_PATH}={settings[0]} with {_WAIT}={settings[1]} fails{where} ({trial.error})"
    remedy = "Report this, with the output of `pytorch-mpi doctor --gpu --json`."
    if settings != _DEFAULT:
        remedy = "Do not use these two settings together on this hardware."
    return Finding(host, "GPU", cause, remedy, "fault" if is_fault else "warning")


def choose_settings(trials: list[GpuTrial]) -> dict[str, str] | None:
    """`stream` frees the host, so it need only not be slower. `direct` has to be faster."""
    times = {(t.device_path, t.device_wait): t.milliseconds for t in trials if t.milliseconds}
    if _DEFAULT not in times:
        return None
    best = _DEFAULT
    for other in (("staged", "stream"), ("direct", "host"), ("direct", "stream")):
        if other not in times or times[other][_ALL_REDUCE] > _MARGIN * times[best][_ALL_REDUCE]:
            continue
        if other[0] == best[0] or _MARGIN * times[other][_BROADCAST] < times[best][_BROADCAST]:
            best = other
    return {_PATH: best[0], _WAIT: best[1]}
