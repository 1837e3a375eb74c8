"""A comparison's results as Markdown."""

from collections.abc import Iterable, Sequence

import goals
import names
from names import Json

from pytorch_mpi.bench.table import format_number, format_size, quartiles


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def format_times(seconds: list[float], per_second: float = 1e6) -> str:
    low, median, high = (format_number(per_second * value) for value in quartiles(seconds))
    return f"{median} ({low} to {high})"


def markdown(results: Json) -> str:
    parts = [
        f"{results['processor']}, {results['cores']} cores, {results['mpi']}. Collectives of "
        f"{results['dtype']} in microseconds: median (quartiles)."
    ]
    for name, setting in results["settings"].items():
        parts.append(f"## {names.SETTINGS[name]}")
        parts += [f"Skipped: {setting['skipped']}"] if "skipped" in setting else _describe(setting)
    if judged := goals.judge(results):
        rows = [
            (
                goal.subject,
                f"{goal.relation} {goal.limit:.2g}",
                "" if goal.measured is None else f"{goal.measured:.2f}",
                goal.verdict(),
            )
            for goal in judged
        ]
        parts += ["## Goals", table(("What", "Goal", "Measured", "Verdict"), rows)]
    return "\n\n".join(parts)


def _describe(setting: Json) -> list[str]:
    parts = [f"PyTorch {setting['torch']}.", _collectives(setting["collectives"])]
    if queue := setting.get("queue"):
        parts.append(f"Each port of the switch queues {queue}.")
    if delay := setting.get("delay"):
        parts.append(f"A packet takes {delay:,} µs from host to host.")
    if link := setting.get("link_bytes_per_second"):
        parts.append(f"iperf3, in each direction at once: {link * 8 / 1e6:.0f} Mbit/s.")
    if "training" in setting:
        types = [(name, format_times(times)) for name, times in setting["half_precision"].items()]
        backends = [
            (name, format_times(times, 1e3), format_number(setting["extra_memory"][name] / 2**20))
            for name, times in setting["training"].items()
        ]
        smallest = [(name, format_times(times)) for name, times in setting["overhead"].items()]
        parts.append(table(("Backend", "all_reduce of 4 B"), smallest))
        parts.append(table(("Type", "all_reduce of 16 Mi elements"), types))
        parts.append(table(("Backend", "Training step in ms", "Extra MiB for 1 GiB"), backends))
    return parts


def _collectives(rows: list[Json]) -> str:
    present = [name for name in names.CONTENDERS if any(name in row["seconds"] for row in rows)]

    def cells(row: Json) -> list[str]:
        seconds, lead = row["seconds"], goals.lead(row["seconds"])
        times = [format_times(seconds[name]) if name in seconds else "lacks it" for name in present]
        return [row["operation"], format_size(row["bytes"]), *times, f"{lead:.2f}" if lead else ""]

    return table(("Operation", "Size", *present, "Lead over the better peer"), map(cells, rows))
