"""`pixi run bench`: that it measures, and compares rightly. Nothing depends on how fast it runs."""

import importlib
import json
import sys

import jobs
import pytest

BENCHMARKS = jobs.HERE.parent.parent / "benchmarks"


def test_the_lead_is_over_the_median_of_the_better_peer_that_ran(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    lead_of = importlib.import_module("report").lead_of
    ours = {"pytorch-mpi": [2, 2, 100], "MPI from C": [1]}
    assert lead_of(ours | {"PyTorch's MPI": [3, 3, 100], "Gloo": [1, 5, 5]}) == 1.5
    assert lead_of(ours | {"Gloo": [1, 5, 5]}) == 2.5
    assert lead_of(ours) is None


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
def test_a_slower_link_has_as_much_more_delay_also_on_cables(tmp_path):
    pytest.importorskip("matplotlib", reason="only the default environment can draw the plot")
    options = ["--python", sys.executable, "--output", tmp_path, "--samples=2"]
    options += ["--settings=ring-of-four", "--operations=all_reduce", "4"]
    jobs.finish(jobs.start([sys.executable, BENCHMARKS / "run.py", *options])).succeeded()
    ring = json.loads((tmp_path / "results.json").read_text())["settings"]["ring-of-four"]
    if "skipped" in ring:
        pytest.skip(ring["skipped"])
    # The opposite host is two cables away, each of five times the usual half a millisecond.
    assert ring["delay"] == 2500
    assert min(ring["collectives"][0]["seconds"]["pytorch-mpi"]) > 0.9 * 2 * 2500e-6


@pytest.mark.slow
def test_the_comparison_with_gloo_runs_in_a_job_of_ones_own():
    program = [sys.executable, BENCHMARKS / "all_reduce.py", "--samples=2", "--dtype=bfloat16", "6"]
    outcome = jobs.finish(jobs.start([*jobs.mpirun(2), *program])).succeeded()
    header, _, figures = outcome.stdout.splitlines()[2:]
    assert header == "| Size | mpi | Gloo | Times as fast |"
    assert figures.startswith("| 6 B | ")
