"""`python -m pytorch_mpi.bench`. Nothing here depends on how fast it runs."""

import argparse
import json
import subprocess
import sys

import jobs
import pytest
import torch.distributed as dist

from pytorch_mpi.bench import options
from pytorch_mpi.bench.cases import Case

PROGRAM = [sys.executable, "-m", "pytorch_mpi.bench"]
# What follows mpirun's options in the line that `bench --dry-run` printed at commit 730aa2d.
STARTER = "import sys; sys.path[:] = filter(None, sys.path); from {} import main; main()"
STORED_RANK = [sys.executable, "-c", STARTER.format("pytorch_mpi.launch.rank"), "127.0.0.1"]
STORED_BENCH = [sys.executable, "-c", STARTER.format("pytorch_mpi.bench.__main__")]


def parse(*argv):
    parser = argparse.ArgumentParser()
    options.add_arguments(parser)
    return parser.parse_args(argv)


def test_options_survive_the_way_from_the_launcher_to_the_ranks():
    given = parse("--sizes", "3,2k,5MiB,1G", "--dtypes=all", "--backend=gloo", "--json")
    assert given.sizes == [3, 2048, 5 * 2**20, 2**30]
    for args in (given, parse()):
        assert parse(*options.to_argv(args)) == args


def test_options_do_not_import_torch():
    source = "import sys, pytorch_mpi.bench.options; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--sizes=0", "'0' is not a size"),
        ("--sizes=4,1.5M", "'1.5M' is not a size"),
        ("--operations=allreduce", "some of all_reduce,"),
        ("--samples=1", "2 or more"),
    ],
)
def test_bad_options_are_explained(argument, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(argument)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("operation", options.OPERATIONS)
@pytest.mark.ranks(3)
def test_the_check_tells_right_results_from_wrong_ones(operation):
    for dtype in options.DTYPES:
        case = Case(operation, dtype, 5000)
        call = case.call_on(dist.group.WORLD)
        assert case.is_right(call)

        def misplaced(call=call, output=case.output):
            call()
            output.copy_(output.roll(1))

        has_no_result = operation == "reduce" and dist.get_rank() != 0
        assert case.is_right(misplaced) == has_no_result


@pytest.mark.ranks(3)
def test_timed_values_stay_varied_and_finite_through_a_sample():
    for dtype in options.DTYPES:
        case = Case("all_reduce", dtype, 64 << 10)
        refill, call = case.refill(), case.call_on(dist.group.WORLD)
        refill.restore()
        for _ in range(max(1, int(refill.most_calls))):
            call()
        assert case.input.isfinite().all()
        assert len(case.input.unique()) > 200


@pytest.mark.extended
def test_a_stored_line_gives_the_released_json_with_bandwidths_as_in_nccl_tests():
    arguments = ["--operations=all", "--sizes=1000", "--samples=2", "--json"]
    words = [f"+{word}" for word in (*STORED_BENCH, *arguments)]
    outcome = jobs.finish(jobs.start([*jobs.mpirun(3), *STORED_RANK, *words])).succeeded()
    report = json.loads(outcome.stdout)
    assert report.keys() >= {"backend", "device", "ranks", "hosts", "torch", "samples", "results"}
    assert (report["ranks"], report["hosts"], report["compression"]) == (3, 1, "auto")
    # 250 elements do not divide among three ranks, and become 252.
    expected = dict.fromkeys(["all_gather", "reduce_scatter", "all_to_all"], (1008, 2 / 3))
    expected |= {"all_reduce": (1000, 4 / 3), "broadcast": (1000, 1), "reduce": (1000, 1)}
    for row in report["results"]:
        assert row.keys() >= {"dtype", "elements", "quartiles_us", "algbw_gb_per_s"}
        size, factor = expected.pop(row["operation"])
        assert (row["bytes"], row["correct"]) == (size, True)
        assert row["busbw_gb_per_s"] == pytest.approx(factor * size / row["time_us"] / 1000)
    assert not expected


def test_a_world_of_one_is_told_the_remedy():
    outcome = jobs.finish(jobs.start(PROGRAM))
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "-n 2" in outcome.stderr
    assert "Traceback" not in outcome.stderr
