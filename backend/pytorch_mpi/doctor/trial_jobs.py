"""Runs the trial jobs, and judges what their ranks report."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_mpi.cluster import protocol
from pytorch_mpi.doctor import mpi_libraries
from pytorch_mpi.findings import Finding, Report, has_faults, sanitize
from pytorch_mpi.jobs import program, supervision
from pytorch_mpi.mpirun import Mpirun
from pytorch_mpi.planning import command_line
from pytorch_mpi.planning.layout import Layout

_DEVICE_PATH = "PYTORCH_MPI_DEVICE_PATH"
_REINSTALL = "Install the environment afresh, with the line that `build-all` or `export` prints."
_LIBRARY_PATH = "If your shell sets LD_LIBRARY_PATH for CUDA, add -x LD_LIBRARY_PATH."


Facts = dict[str, Any]


class Trial(NamedTuple):
    # Each rank's host, and all that the rank reported.
    ranks: list[tuple[str, Facts]]
    # Why the job failed, in mpirun's words or ours.
    failure: str | None


class Setup(NamedTuple):
    mpirun: Mpirun
    layout: Layout
    timeout: float
    variables: Mapping[str, str]


def run_all(report: Report, setup: Setup) -> None:
    layout, chosen = setup.layout, setup.variables
    name = layout.launcher.name
    staged = run(setup, {_DEVICE_PATH: "staged"})
    judge(report, name, staged, layout.transport if len(layout.ranks) > 1 else "shared memory")
    if has_faults(report.findings):
        return
    if all("gpu" in facts for _, facts in staged.ranks):
        direct = run(setup, {_DEVICE_PATH: "direct"})
        judge_direct(report, name, staged, direct, chosen.get(_DEVICE_PATH) == "direct")
    else:
        report.observe(name, "CUDA-aware MPI", "not tried, since a rank has no GPU")


def run(
    setup: Setup, more: Mapping[str, str], probe: str = "probe", last_fact: str = "all_reduce"
) -> Trial:
    launcher, layout, timeout, chosen = setup
    command = program.own_module(f"pytorch_mpi.doctor.{probe}").command
    words = command_line.for_ranks(launcher, layout, command, os.environ)
    others: list[str] = []
    options = supervision.Options(grace=0, timeout=timeout, capture=True)
    outcome = supervision.run(words, {**chosen, **more}, layout, options, others.append)
    if outcome.was_interrupted:
        raise KeyboardInterrupt
    ranks: list[tuple[str, Facts]] = [(node.name, {}) for node in layout.by_rank]
    for line in outcome.output:
        if message := protocol.decode(line):
            ranks[message["rank"]][1].update(message)
        elif line.strip(b"-\r\n "):
            others.append(line.decode(errors="replace"))
    if outcome.timed_out:
        return Trial(ranks, f"it did not finish in {timeout:g} s")
    if outcome.status or not all(last_fact in facts for _, facts in ranks):
        return Trial(ranks, sanitize(" ".join(others)) or f"exit status {outcome.status}")
    return Trial(ranks, None)


def judge_ranks(report: Report, ranks: list[tuple[str, Facts]]) -> list[Finding]:
    """Add to the report what the ranks say of themselves, and return the findings in that."""
    findings = [each for host, facts in ranks for each in _judge_rank(report, host, facts)]
    # Two ranks of one host say the same.
    report.observations[:] = dict.fromkeys(report.observations)
    report.findings[:] = dict.fromkeys(report.findings + findings)
    return findings


def judge(report: Report, launcher: str, trial: Trial, transport: str) -> None:
    findings = judge_ranks(report, trial.ranks)
    if trial.failure is None:
        facts = trial.ranks[0][1]
        report.observe(
            launcher,
            "all-reduce",
            f"right on {len(trial.ranks)} ranks over {transport}; "
            f"{_rate(facts['all_reduce'])} for {facts['bytes'] >> 20} MiB on {facts['device']}",
        )
    elif not has_faults(findings):
        late = [host for host, facts in trial.ranks if "ready" not in facts]
        is_one_host = 0 < len(late) < len(trial.ranks)
        report.fault(
            late[0] if is_one_host else launcher,
            "all-reduce",
            f"the trial job failed: {trial.failure}",
            "Check the OMPI_MCA_* and UCX_* variables, try the other --transport, or on slow "
            "boards raise --timeout. `pytorch-mpi bench` shows all of mpirun's output.",
        )


def judge_direct(
    report: Report, launcher: str, staged: Trial, direct: Trial, is_chosen: bool
) -> None:
    """It is a fault only for a user who has asked for it."""
    if direct.failure is None:
        before, after = (trial.ranks[0][1]["broadcast"] for trial in (staged, direct))
        advice = f"set {_DEVICE_PATH}=direct" if after > 1.1 * before else "keep the default"
        rates = f"broadcast at {_rate(after)}, against {_rate(before)} staged"
        report.observe(launcher, "CUDA-aware MPI", f"works: {rates}, so {advice}")
        return
    errors = (sanitize(facts["error"]) for _, facts in direct.ranks if "error" in facts)
    reason = next(errors, direct.failure)
    if is_chosen:
        cause = f"{_DEVICE_PATH} is direct, but CUDA-aware transfers fail ({reason})"
        report.fault(launcher, "CUDA-aware MPI", cause, "Unset the variable.")
    else:
        result = f"does not work, and the default does not need it ({reason})"
        report.observe(launcher, "CUDA-aware MPI", result)


def _judge_rank(report: Report, host: str, facts: Facts) -> Iterator[Finding]:
    if "torch" in facts:
        report.observe(host, "PyTorch", facts["torch"])
    if "mpi" in facts:
        for check in ("mpi", "ucx"):
            loaded = "; ".join(f"{version}, {path}" for path, version in facts[check].items())
            report.observe(host, check.upper(), loaded or "not loaded")
        yield from _judge_libraries(host, facts)
    if "ready" in facts:
        report.observe(host, "GPU", f"runs on {facts['gpu']}" if "gpu" in facts else "none")
        if "gpu" not in facts and facts["has_gpu_driver"] and not facts["hides_gpus"]:
            yield _explain_unused_gpu(host, facts)
    if "error" in facts:
        yield _explain_error(host, facts)


def _explain_unused_gpu(host: str, facts: Facts) -> Finding:
    if facts["cuda"] and (closed := facts["closed_devices"]):
        groups = ",".join(map(str, sorted({*closed.values()} - {0})))
        remedy = (
            f"Join the owning groups there with `sudo usermod -aG {groups} $USER` and log in "
            "again, or give them to a container with --group-add."
            if groups
            else "Only root may. Give the files to a group of yours with a udev rule."
        )
        return Finding(host, "GPU", f"this user may not open {', '.join(closed)}", remedy)
    reason = "cannot start CUDA" if facts["cuda"] else "was built without CUDA"
    remedy = (
        "Install the packages of the target that `mpiforge detect` names, and check "
        f"CUDA_VISIBLE_DEVICES. {_LIBRARY_PATH}"
    )
    finding = Finding(host, "GPU", f"it has a GPU, but PyTorch {reason}", remedy)
    return finding if facts["cuda"] else finding.as_warning()


def _judge_libraries(host: str, facts: Facts) -> Iterator[Finding]:
    prefix = Path(facts["mpirun"]).parent.parent
    for path, version in facts["mpi"].items():
        if mpi_libraries.is_unsafe_with_threads(version, facts["machine"]):
            yield Finding(
                host,
                "MPI",
                f"{version} can hang or crash on Arm, when several threads send as ours do",
                f"Replace {path} with Open MPI 5.0.11 or later, or with one that this mpiforge "
                "has built. An exported wheel brings its own.",
                "warning",
            )
        if not Path(path).is_relative_to(prefix):
            yield Finding(
                host,
                "MPI",
                f"another MPI shadows ours: {path} is loaded, but mpirun is {facts['mpirun']}",
                "Take the other MPI out of LD_PRELOAD and LD_LIBRARY_PATH.",
            )
    if facts["missing"]:
        cause = f"plug-ins of MPI or UCX cannot load without {', '.join(facts['missing'])}"
        remedy = (
            "Install or upgrade the system packages that have them, such as rdma-core for RoCE. "
            "An environment from `mpiforge install` or conda brings its own rdma-core."
        )
        yield Finding(host, "libraries", cause, remedy, "warning")


def _explain_error(host: str, facts: Facts) -> Finding:
    error = sanitize(facts["error"])
    if missing := re.search(r"(\S+): cannot open shared object file", error):
        return Finding(
            host,
            "libraries",
            f"the library {missing[1]} is missing",
            f"{_REINSTALL} {_LIBRARY_PATH}",
        )
    if facts["failed_step"] == "load":
        cause = f"PyTorch or the backend does not load ({error})"
        # That error has its own remedy, and the same packages again would not help.
        return Finding(host, "PyTorch", cause, "" if "does not fit" in error else _REINSTALL)
    if facts["failed_step"] == "gpu":
        return Finding(
            host,
            "GPU",
            f"PyTorch's GPU code does not run on {facts.get('gpu', 'this GPU')} ({error})",
            "Install the packages of the target that `mpiforge detect` names on this host.",
        )
    remedy = (
        "Check the PYTORCH_MPI_*, OMPI_MCA_* and UCX_* variables, or try the other --transport."
    )
    return Finding(host, "all-reduce", f"the all-reduce failed ({error})", remedy)


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e6:,.0f} MB/s"
