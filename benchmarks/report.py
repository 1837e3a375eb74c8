"""A comparison's results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence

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


def lead_of(seconds: Json) -> float | None:
    """Return how many times as fast ours is as the better of the peers that ran."""
    times = [statistics.median(seconds[peer]) for peer in names.PEERS if peer in seconds]
    return float(min(times) / statistics.median(seconds[names.OURS])) if times else None


def markdown(results: Json) -> str:
    parts = [
        f"{results['processor']}, {results['cores']} cores, {results['mpi']}. Collectives of "
        f"{results['dtype']} in microseconds: median (quartiles)."
    ]
    for name, setting in results["settings"].items():
        parts.append(f"## {names.SETTINGS[name]}")
        parts += [f"Skipped: {setting['skipped']}"] if "skipped" in setting else _describe(setting)
    return "\n\n".join(parts)


def _describe(setting: Json) -> list[str]:
    parts = [f"PyTorch {setting['torch']}.", _collectives(setting["collectives"])]
    if queue := setting.get("queue"):
        parts.append(f"Each port of the switch queues {queue}.")
    if delay := setting.get("delay"):
        parts.append(f"A packet takes {delay:,} µs from host to host.")
    if "training" in setting:
        steps = [(name, format_times(times, 1e3)) for name, times in setting["training"].items()]
        parts.append(table(("Backend", "Training step in ms"), steps))
    if "overhead" in setting:
        smallest = [(name, format_times(times)) for name, times in setting["overhead"].items()]
        types = [(name, format_times(times)) for name, times in setting["half_precision"].items()]
        memory = [(name, format_number(n / 2**20)) for name, n in setting["extra_memory"].items()]
        parts += [
            table(("Backend", "all_reduce of 4 B"), smallest),
            table(("Type", "all_reduce of 16 Mi elements"), types),
            table(("Backend", "Extra MiB for an all_reduce of 1 GiB"), memory),
            f"Milliseconds added to `import torch`: {format_times(setting['import_seconds'], 1e3)}",
        ]
    return parts


def _collectives(rows: list[Json]) -> str:
    present = [name for name in names.CONTENDERS if any(name in row["seconds"] for row in rows)]

    def cells(row: Json) -> list[str]:
        seconds, lead = row["seconds"], lead_of(row["seconds"])
        times = [format_times(seconds[name]) if name in seconds else "lacks it" for name in present]
        return [row["operation"], format_size(row["bytes"]), *times, f"{lead:.2f}" if lead else ""]

    return table(("Operation", "Size", *present, "Lead over the better peer"), map(cells, rows))
