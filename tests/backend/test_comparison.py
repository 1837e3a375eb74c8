"""`pixi run bench`: that it measures, and judges rightly. Nothing depends on how fast it runs."""

import importlib
import json
import sys

import jobs
import pytest

BENCHMARKS = jobs.HERE.parent.parent / "benchmarks"
MIB = 1 << 20


@pytest.fixture
def goals(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("goals")


def row(size, ours, builtin, gloo):
    times = {"pytorch-mpi": ours, "PyTorch's MPI": builtin, "Gloo": gloo}
    # The outlier shows that medians are compared.
    seconds = {name: [time, time, 100] for name, time in times.items() if time}
    return {"operation": "all_reduce", "bytes": size, "seconds": seconds}


def verdicts(goals, name, **setting):
    judged = goals.judge({"dtype": "float32", "settings": {name: setting}})
    return [(goal.measured and round(goal.measured, 2), goal.verdict()) for goal in judged]


def test_goals_compare_medians_with_each_peer_and_with_the_better_one(goals):
    rows = [row(4, 1, 1.7, 30), row(MIB, 10, 20, 9)]
    assert verdicts(goals, "one-machine", collectives=rows) == [
        (1.7, "MISSED"),
        (30, "holds"),
        (0.9, "MISSED"),
    ]


def test_a_goal_without_its_peer_is_not_called_met(goals):
    judged = verdicts(goals, "one-machine", collectives=[row(4, 1, None, 30)])
    assert judged[0] == (None, "not measured")


def test_a_shaped_link_is_judged_by_its_share_of_the_rate(goals):
    rows = [row(16 * MIB, 1, 2, 3)]
    rows[0]["seconds"]["Without compression"] = [2, 2]
    judged = verdicts(goals, "tcp-1gbit", collectives=rows, link_bytes_per_second=10 * MIB)
    assert judged == [(2, "holds"), (0.8, "MISSED")]


@pytest.mark.slow
def test_a_short_comparison_gives_samples_tables_and_a_plot(tmp_path):
    pytest.importorskip("matplotlib", reason="only the default environment can draw the plot")
    options = ["--python", sys.executable, "--output", tmp_path, "--samples=2"]
    options += ["--settings=one-machine,tcp", "--operations=all_reduce,all_to_all", "4096"]
    outcome = jobs.finish(jobs.start([sys.executable, BENCHMARKS / "run.py", *options])).succeeded()
    settings = json.loads((tmp_path / "results.json").read_text())["settings"]
    assert list(settings) == ["one-machine", "tcp"]
    for measured in settings["one-machine"]["collectives"]:
        assert {"pytorch-mpi", "Gloo", "MPI from C"} <= measured["seconds"].keys()
        assert all(len(times) == 2 and min(times) > 0 for times in measured["seconds"].values())
    assert "| all_to_all | 4 KiB |" in outcome.stdout
    assert (tmp_path / "performance.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_comparison_with_gloo_runs_in_a_job_of_ones_own():
    program = [sys.executable, BENCHMARKS / "all_reduce.py", "--samples=2", "--dtype=bfloat16", "6"]
    outcome = jobs.finish(jobs.start([*jobs.mpirun(2), *program])).succeeded()
    header, _, figures = outcome.stdout.splitlines()[2:]
    assert header == "| Size | mpi | Gloo | Times as fast |"
    assert figures.startswith("| 6 B | ")
