"""The reports of `doctor`, `run` and `jobs`, and the progress of `sync`."""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from pytorch_mpi import version
from pytorch_mpi.findings import GpuReport, Report, has_faults, some
from pytorch_mpi.history.registry import Job
from pytorch_mpi.jobs.report import JobReport, RankReport, StepReport

_LOG_EVERY_SECONDS = 10
_MOST_HOSTS_NAMED = 6


def say(text: str) -> None:
    """stdout is the job's."""
    write(signed(text))


def signed(text: str) -> str:
    return text if text.startswith(("error: ", "warning: ")) else f"pytorch-mpi: {text}"


def write(text: str) -> None:
    # Ctrl-C also ends a `tee` that reads this, and the ranks must still get to save.
    with suppress(OSError):
        os.write(2, os.fsencode(f"{text}\n"))


class ProgressLine:
    """A terminal gets one line that changes, and a log gets a line now and then."""

    def __init__(self) -> None:
        self._states: dict[str, str] = {}
        self._lock = threading.Lock()
        self._logged_at = time.monotonic()

    def update(self, host: str, state: str) -> None:
        with self._lock:
            if self._states.get(host) == state and sys.stderr.isatty():
                return
            self._states[host] = state
            busy = [
                f"{name} {each}" for name, each in sorted(self._states.items()) if each != "100%"
            ]
            line = "copying: " + (", ".join(busy[:4]) or "checking")
            if sys.stderr.isatty():
                print(f"\r\x1b[K{line[:79]}", end="", file=sys.stderr, flush=True)
            elif time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS:
                self._logged_at = time.monotonic()
                say(line)

    def close(self) -> None:
        if self._states and sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def format_job_report(report: JobReport) -> str:
    lines = _table([_cells(rank) for rank in report.ranks], str.rjust)
    if report.slowest_rank is not None:
        lines.append(f"The slowest is rank {report.slowest_rank}.")
    if report.step:
        lines += ["", *_describe_step(report.step), ""]
    return "\n".join(["", *lines, *filter(None, [report.advice])])


def _describe_step(step: StepReport) -> list[str]:
    text = f"A step takes {step.seconds:.3g} s, as the median of {step.steps:,}."
    if step.bytes:
        text += (
            f" In it, rank {step.rank} sends {step.compressed_bytes / 1e6:,.2f} MB, transfers for "
            f"{step.transferring_seconds:.3f} s and waits for {step.waiting_seconds:.3f} s."
        )
    if not step.link:
        return [text, "There is no prediction, since no gradients of a DDP model were seen."]
    rows = [
        {
            "boards": str(each.boards),
            "exact gradients": f"{each.exact_seconds:.3g} s, {each.exact_speed:.2f} x",
            "compressed": f"{each.compressed_seconds:.3g} s, {each.compressed_speed:.2f} x",
        }
        for each in step.predictions
    ]
    source = "as measured" if step.link.is_measured else "as assumed"
    return [
        text,
        f"With this batch on each board, and links of {step.link.mbit_per_s:,.0f} Mbit/s {source}, "
        "expect this step and this work against one board's:",
        *_table(rows, str.rjust),
    ]


def format_jobs(jobs: Sequence[Job]) -> str:
    rows = [
        {
            "job": str(job.number),
            "name": job.name,
            "state": format_state(job),
            "started": job.started[:16].replace("T", " "),
            "time": str(timedelta(seconds=round(job.seconds))),
            "restarts": str(job.restarts),
            "hosts": some(job.hosts, _MOST_HOSTS_NAMED, ","),
        }
        for job in jobs
    ]
    return "\n".join(_table(rows, str.ljust))


def format_job(job: Job) -> str:
    rows = [
        {
            "rank": str(rank.rank),
            "host": rank.host,
            "memory": _megabytes(rank.memory_bytes if job.is_active else None),
            "peak memory": _megabytes(rank.peak_memory_bytes),
            "temperature": _show(rank.celsius, "{:.0f} C"),
            "in calls": _show(rank.seconds_in_calls, "{:,.1f} s"),
            "status": _show(rank.status, "{}"),
            "note": "killed for memory" * rank.killed_for_memory,
        }
        for rank in job.ranks
    ]
    return "\n".join([format_jobs([job]), "", *_table(rows, str.rjust)]).rstrip()


def format_state(job: Job) -> str:
    return f"failed with {job.status}" if job.state == "failed" else job.state


def _table(rows: Sequence[dict[str, str]], justify: Callable[[str, int], str]) -> list[str]:
    """A column that no row fills is left out."""
    names = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    table = [names, *([row[name] or "-" for name in names] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(justify, row, widths)).rstrip() for row in table]


def _show(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f} MB"


def _cells(rank: RankReport) -> dict[str, str]:
    return {
        "rank": str(rank.rank),
        "host": rank.host,
        "computing": f"{rank.computing_seconds:,.1f} s",
        "waiting": f"{rank.waiting_seconds:,.1f} s",
        "transferring": f"{rank.transferring_seconds:,.1f} s",
        "to send": f"{rank.bytes / 1e6:,.1f} MB",
        "compressed": f"{rank.compressed_bytes / 1e6:,.1f} MB",
        "power mode": rank.power_mode or "",
        "hottest": _show(rank.highest_celsius, "{:.0f} C"),
        "throttled": _show(rank.throttled_seconds, "{:,.0f} s"),
        "overcurrents": _show(rank.overcurrent_events, "{:,}"),
    }


def print_doctors_report(report: Report) -> None:
    print(f"pytorch-mpi {version.describe()}\n")
    for host in dict.fromkeys(each.host for each in report.observations):
        print(host)
        for each in report.observations:
            if each.host == host:
                print(f"  {each.check:<16}{each.result}")
    print()
    if report.gpu:
        _print_gpu_report(report.gpu)
    for finding in report.findings:
        print(f"{finding.severity}: {finding}")
    if not has_faults(report.findings):
        print("No faults found.")


def _print_gpu_report(gpu: GpuReport) -> None:
    times = [trial.milliseconds or {} for trial in gpu.trials] + [gpu.gloo_milliseconds or {}]
    rows: dict[str, list[str]] = {
        "device path": [trial.device_path for trial in gpu.trials] + ["Gloo"],
        "wait": [trial.device_wait for trial in gpu.trials],
        "cases": [trial.result for trial in gpu.trials],
    }
    for name in dict.fromkeys(name for column in times for name in column):
        rows[f"{name}, ms"] = [f"{column[name]:.3f}" if column else "" for column in times]
    for name, cells in rows.items():
        print(f"{name:<30}" + "".join(f"{cell:>12}" for cell in cells))
    if gpu.settings:
        print("\nUse", *(f"{name}={value}" for name, value in gpu.settings.items()))
    print()
