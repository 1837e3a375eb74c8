"""Compare the settings of PYTORCH_MPI_COMPRESSION with Gloo, on distilgpt2."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import huggingface_hub
import plot
import report
from hosts import Cluster
from names import GLOO, MODEL, Json

from pytorch_mpi.bench.options import names_from, parse_samples
from pytorch_mpi.bench.table import format_size

HERE = Path(__file__).resolve().parent
_SLOW = (Cluster(2, rate=1000), Cluster(4, rate=250))
PARTS = {
    "gradients": _SLOW,
    "noise": _SLOW,
    "fast-links": (Cluster(1, 2), Cluster(2), Cluster(4)),
    "steps": _SLOW[:1],
    # A lossy codec runs whatever the rate, and the loss does not depend on it.
    "loss": (Cluster(2),),
}
# Short calls get more samples, and training steps fewer.
_SAMPLES = {"gradients": 9, "noise": 9, "fast-links": 60, "steps": 9, "loss": 0}


def describe(rows: list[Json]) -> str:
    settings = list(rows[0]["seconds"])
    base = GLOO if GLOO in settings else "off"

    def cells(row: Json) -> list[str]:
        seconds = row["seconds"]
        subject = row.get("wrapper") or f"{row['values']}, {format_size(row['bytes'])}"
        return [subject] + [
            f"{report.format_times(seconds[name], 1e3)}: "
            f"{median(seconds[base]) / median(seconds[name]):.2f}"
            if name in seconds
            else ""
            for name in settings
        ]

    legend = f"Milliseconds, as the median (quartiles): times as fast as {base}."
    return legend + "\n\n" + report.table(("", *settings), map(cells, rows))


def measure(part: str, cluster: Cluster, args: argparse.Namespace) -> str:
    if reason := cluster.unavailable_reason():
        return f"Skipped: {reason}"
    path = args.output.resolve() / f"{part}-{cluster.hosts}.json"
    with tempfile.TemporaryDirectory() as folder:
        samples = args.samples or _SAMPLES[part]
        cluster.run(Path(folder), HERE / "compression_ranks.py", part, samples, path)
    results = json.loads(path.read_text())
    if part != "loss":
        return describe(results)
    plot.draw_losses(results, args.output / "loss.png")
    rows = ([step, *(f"{run[step]:.4f}" for run in results.values())] for step in results["off"])
    return report.table(("Step", *results), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--parts",
        type=names_from(tuple(PARTS)),
        default="all",
        metavar="LIST",
        help=f"only some of {', '.join(PARTS)}",
    )
    parser.add_argument("--samples", type=parse_samples, help="for each figure")
    parser.add_argument("--output", type=Path, default=HERE.parent / "build/bench", metavar="DIR")
    args = parser.parse_args()
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        huggingface_hub.snapshot_download(
            MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"]
        )
        for part in args.parts:
            for cluster in PARTS[part]:
                print(f"## {part}: hosts: {cluster.hosts}, Mbit/s: {cluster.rate or 'no limit'}\n")
                print(measure(part, cluster, args), end="\n\n", flush=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
