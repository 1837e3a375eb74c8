"""Judges the times that the manual promises, such as how soon a failed job has ended everywhere.

Usage: scenarios.py PYTEST'S ARGUMENTS...
The tests that are marked `timed` set each scene, and print its figures. Use a quiet machine.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

RUNS = 3


def measure(arguments: list[str]) -> Iterator[tuple[str, float, float]]:
    """Run the tests once, and yield each figure with its name and goal."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        options = ["-q", f"--junitxml={results}", "-o", "junit_logging=system-out"]
        if status := subprocess.call([sys.executable, "-m", "pytest", *options, *arguments]):
            sys.exit(status)
        tests = ElementTree.parse(results).iter("testcase")
    for test in tests:
        for line in test.findtext("system-out", "").splitlines():
            if line.startswith("figure:"):
                what, value, goal = json.loads(line.removeprefix("figure:"))
                yield f"{test.get('name')}: {what}", value, goal


def main() -> int:
    samples: dict[tuple[str, float], list[float]] = defaultdict(list)
    for _ in range(RUNS):
        for name, value, goal in measure(sys.argv[1:]):
            samples[name, goal].append(value)
    medians = {key: statistics.median(values) for key, values in samples.items()}
    print(f"{'median':>8} {'at most':>8}")
    for (name, goal), median in medians.items():
        print(f"{median:8.3g} {goal:8.3g}  {name}{'  MISSED' * (median > goal)}")
    return int(any(median > goal for (_, goal), median in medians.items()))


if __name__ == "__main__":
    sys.exit(main())
