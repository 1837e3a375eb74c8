"""Draws the benchmarks' plots."""

from pathlib import Path

import names
from matplotlib.figure import Figure
from names import Json

from pytorch_mpi.bench.table import format_size, quartiles

_COLUMNS = 4
_STYLES = dict(zip(names.CONTENDERS, ("C0o-", "C1s-", "C2^-", "C7.--", "C0.:"), strict=True))


def draw(results: Json, path: Path) -> None:
    """Draw time against size, for each operation in each setting."""
    panels: dict[str, list[Json]] = {}
    for name, setting in results["settings"].items():
        for row in setting.get("collectives", []):
            panels.setdefault(f"{row['operation']}\n{names.SETTINGS[name]}", []).append(row)
    # One size makes no curve.
    panels = {title: rows for title, rows in panels.items() if len(rows) > 1} or panels

    lines = len(panels) // _COLUMNS + bool(len(panels) % _COLUMNS)
    figure = Figure(figsize=(3.2 * _COLUMNS, 3.2 * lines + 0.4), layout="constrained")
    legend = {}
    for index, (title, rows) in enumerate(panels.items()):
        axes = figure.add_subplot(lines, _COLUMNS, index + 1, xscale="log", yscale="log")
        for name, style in _STYLES.items():
            if not (ran := [row for row in rows if name in row["seconds"]]):
                continue
            sizes = [row["bytes"] for row in ran]
            spreads = [quartiles([1e6 * each for each in row["seconds"][name]]) for row in ran]
            low, median, high = zip(*spreads, strict=True)
            (legend[name],) = axes.plot(sizes, median, style, markersize=3)
            axes.fill_between(sizes, low, high, color=legend[name].get_color(), alpha=0.2, lw=0)
        ticks = [4, 1 << 10, 256 << 10, 64 << 20]
        axes.set_xticks(ticks, [format_size(size) for size in ticks])
        axes.set_title(title, fontsize=10)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supylabel("Microseconds for one call: median and quartiles", fontsize=10)
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=90)


def draw_losses(losses: Json, path: Path) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss on held-out text")
    for (setting, by_step), style in zip(losses.items(), ("C0o-", "C1x--"), strict=True):
        axes.plot([*map(int, by_step)], [*by_step.values()], style, label=setting)
    axes.legend(title="PYTORCH_MPI_COMPRESSION")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=90)


def draw_curves(tasks: Json, path: Path) -> None:
    """Draw each task's held-out result against the step, with a colour for each seed."""
    figure = Figure(figsize=(3.8 * len(tasks), 3.4), layout="constrained")
    for index, (title, runs) in enumerate(tasks.items()):
        axes = figure.add_subplot(
            1, len(tasks), index + 1, xlabel="Step", ylabel=runs[0]["measure"]
        )
        for run in runs:
            style = f"C{run['seed']}" + ("-" if run["gradients"] == "exact" else "x--")
            # The start would squeeze the rest together.
            steps, results = zip(*run["curve"][1:], strict=True)
            axes.plot(steps, results, style, label=f"{run['gradients']}, seed {run['seed']}")
        axes.set_title(title, fontsize=10)
        axes.legend(fontsize=8)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=90)
