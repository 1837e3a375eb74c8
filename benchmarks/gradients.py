"""Measure compressed gradients: their speed, what they do to training, and the report's guesses."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import huggingface_hub
import names
import plot
import report
from hosts import USUAL_DELAY, Cluster, output_of

from pytorch_mpi.bench.options import names_from

HERE = Path(__file__).resolve().parent
# A seventeenth of a gigabit, for board.py.
_RATE = 59
_WAYS = {
    "gloo": "Gloo",
    "exact": "Exact gradients, the default",
    "int8": "`PYTORCH_MPI_COMPRESSION=int8`",
    "powersgd": "PyTorch's PowerSGD hook at rank 16",
    "compressed": "`--gradients compressed`",
}
_OTHER_WAYS = {
    "lora": "LoRA at rank 8",
    "accumulated": "Eight accumulated batches",
    "fsdp2": "FSDP2",
    "pipeline": "A pipeline of eight microbatches",
}
# Each has its link's Mbit/s, and board.py's options.
_PREDICTED = {
    "The board's model": (_RATE, []),
    "Six layers of width 256 under autocast": (100, ["--width=256", "--layers=6", "--autocast"]),
    "Four layers of width 512, and 1 s": (250, ["--width=512", "--layers=4", "--seconds=1"]),
}
# Each has its title, and the seeds of its runs with compressed gradients.
_TASKS = {
    "distilgpt2": ("Fine-tuning distilgpt2", (0,)),
    "resnet18": ("Fine-tuning ResNet-18 on digits", (0, 1)),
    "transformer": ("A small transformer from nothing", (0, 1)),
}


def _results_of(cluster: Cluster, *program: object) -> Any:
    """The program's last word is the file for them."""
    if reason := cluster.unavailable_reason():
        sys.exit(f"error: {reason}")
    with tempfile.TemporaryDirectory() as folder:
        cluster.run(Path(folder), *program, path := Path(folder, "results.json"))
        return json.loads(path.read_text())


def _time_boards(hosts: int, rate: int, *options: str) -> dict[str, list[float]]:
    """The board sleeps in real time, so the delay is not lengthened with the link."""
    cluster = Cluster(hosts, rate=rate * (hosts > 1), delay=round(USUAL_DELAY * rate / 1000))
    return dict(_results_of(cluster, HERE / "board.py", *options, "--results"))


def speed(ways: dict[str, str], *options: str) -> str:
    alone = median(_time_boards(1, _RATE)["exact"])
    rows = (
        [ways[way], report.format_times(seconds, 1e3), f"{4 * alone / median(seconds):.2f}"]
        for way, seconds in _time_boards(4, _RATE, *options, "--ways", *ways).items()
    )
    header = ("Four hosts", "Milliseconds a batch (quartiles)", "Times the work of one host")
    return f"One host takes {alone:.3f} s.\n\n{report.table(header, rows)}"


def _predictions() -> Iterator[list[str]]:
    for title, (rate, options) in _PREDICTED.items():
        with tempfile.NamedTemporaryFile() as file:
            run = ["pytorch-mpi", "run", "--no-config", "-n", 1, f"--report-link={rate}"]
            output_of(*run, f"--report-json={file.name}", HERE / "board.py", *options)
            predictions = json.load(file)["step"]["predictions"]
        for each in predictions[1:]:
            ways = ("exact", "compressed")
            measured = _time_boards(each["boards"], rate, *options, "--samples=5", "--ways", *ways)
            pairs = ((each[f"{way}_seconds"], median(measured[way])) for way in ways)
            cells = (f"{said:.2f}, {seen:.2f} ({said / seen - 1:+.0%})" for said, seen in pairs)
            yield [f"{title}, at {rate} Mbit/s", str(each["boards"]), *cells]


def learn(task: str, output: Path) -> str:
    """Exact runs have the same bits on any link, and are far quicker on one machine."""
    runs = []
    for gradients, seeds in (("compressed", _TASKS[task][1]), ("exact", (0, 1))):
        cluster = Cluster(1, 4) if gradients == "exact" else Cluster(4)
        for seed in seeds:
            variables = {"PYTORCH_MPI_GRADIENTS": gradients}
            run = _results_of(cluster._replace(variables=variables), HERE / "tasks.py", task, seed)
            runs.append(run | {"gradients": gradients, "seed": seed})
            (output / f"{task}.json").write_text(json.dumps(runs))
    files = {title: output / f"{name}.json" for name, (title, _) in _TASKS.items()}
    measured = {
        title: json.loads(file.read_text()) for title, file in files.items() if file.exists()
    }
    plot.draw_curves(measured, output / "gradients.png")

    def cells(run: names.Json) -> list[str]:
        fewer = f"{run['exact_bytes'] / run['bytes']:.1f}" if run["bytes"] else ""
        return [run["gradients"], str(run["seed"]), f"{run['curve'][-1][1]:.4f}", fewer]

    header = ("Gradients", "Seed", runs[0]["measure"], "Times fewer bytes")
    return report.table(header, map(cells, runs))


def measure(part: str, output: Path) -> str:
    if part == "speed":
        return speed(_WAYS)
    if part == "other-ways":
        return speed(_OTHER_WAYS, "--samples=3")
    if part == "unequal":
        return speed({"compressed": "With one board half as fast"}, "--slowest=2")
    if part == "predictions":
        header = ("Seconds a step: predicted, measured", "Hosts", "Exact", "Compressed")
        return report.table(header, _predictions())
    for model in (names.MODEL, names.IMAGE_MODEL):
        wanted = ["config.json", "model.safetensors", "tokenizer*.json"]
        huggingface_hub.snapshot_download(model, allow_patterns=wanted)
    return learn(part, output)


def main() -> None:
    parts = ("speed", "other-ways", "unequal", "predictions", *_TASKS)
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--parts",
        type=names_from(parts),
        default="all",
        metavar="LIST",
        help=f"only some of {', '.join(parts)}",
    )
    parser.add_argument("--output", type=Path, default=HERE.parent / "build/bench", metavar="DIR")
    args = parser.parse_args()
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        for part in args.parts:
            print(f"## {part}\n\n{measure(part, args.output)}", end="\n\n", flush=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
