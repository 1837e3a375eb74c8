"""What `doctor --gpu` makes of its trials, also of outcomes that the stand-in never gives."""

from types import SimpleNamespace

import pytest

from pytorch_mpi.cli import display
from pytorch_mpi.doctor import gpu_trials, trial_jobs
from pytorch_mpi.findings import Report, has_faults

PATH, WAIT = "PYTORCH_MPI_DEVICE_PATH", "PYTORCH_MPI_DEVICE_WAIT"
LOADED = {"ready": True, "gpu": "Orin (sm_87)"}


def passing(all_reduce=100, broadcast=100):
    times = {"all-reduce of 25 MiB": all_reduce, "broadcast of 25 MiB": broadcast}
    return {**LOADED, "passed": 16, "case": None, "milliseconds": times}


def failing(error="wrong values"):
    return {**LOADED, "passed": 3, "case": "gather", "failed_step": "transfer", "error": error}


NOT_AWARE = failing("this MPI cannot use CUDA memory")


@pytest.fixture
def examine(monkeypatch):
    """Takes what rank 1 reports in each job that is run, in their order."""

    def examine(*outcomes, chosen=None):
        left = list(outcomes)

        def run(*_):
            facts = left.pop(0)
            first = {"passed": 4, **LOADED} if "error" in facts else facts
            return trial_jobs.Trial([("a", first), ("b", facts)], facts.get("error") and "status 1")

        monkeypatch.setattr(trial_jobs, "run", run)
        report, layout = Report(), SimpleNamespace(launcher=SimpleNamespace(name="a"))
        gpu_trials.run_all(report, trial_jobs.Setup(None, layout, 1, chosen or {}))
        assert not left
        return report

    return examine


@pytest.mark.parametrize(
    ("others", "advice"),
    [
        ([passing(105), NOT_AWARE], "staged stream"),
        ([passing(120), NOT_AWARE], "staged host"),
        ([failing(), passing(), passing()], "staged host"),
        ([passing(), passing(100, 95), passing(100, 95)], "staged stream"),
        ([passing(), passing(100, 50), failing()], "direct host"),
        ([passing(), passing(100, 50), passing(100, 50)], "direct stream"),
        ([passing(), passing(150, 50), passing(150, 50)], "staged stream"),
    ],
)
def test_the_advice_is_what_has_passed_and_pays(examine, others, advice):
    report = examine(passing(), *others)
    assert report.gpu.settings == dict(zip((PATH, WAIT), advice.split(), strict=True))
    assert not has_faults(report.findings)


@pytest.mark.parametrize(("chosen", "severity"), [({}, "warning"), ({WAIT: "stream"}, "fault")])
def test_a_failure_is_a_fault_if_the_user_has_chosen_it(examine, chosen, severity):
    report = examine(passing(), failing(), NOT_AWARE, chosen=chosen)
    [finding] = report.findings
    assert finding.severity == severity
    assert f'{WAIT}=stream fails in the case "gather" (wrong values)' in finding.cause
    assert [trial.cases_passed for trial in report.gpu.trials] == [16, 3, 0, 0]


def test_nothing_is_advised_if_the_defaults_fail(examine):
    report = examine(failing(), passing(), NOT_AWARE)
    assert report.gpu.settings is None
    assert has_faults(report.findings)


def test_a_path_that_the_user_has_chosen_must_be_available(examine):
    [finding] = examine(passing(), passing(), NOT_AWARE, chosen={PATH: "direct"}).findings
    assert (finding.severity, "not CUDA-aware" in finding.cause) == ("fault", True)


def test_without_a_gpu_there_is_one_fault_and_one_job(examine):
    report = examine({"ready": True, "has_gpu_driver": False})
    assert [finding.cause for finding in report.findings] == ["PyTorch finds no GPU"]
    assert report.gpu is None


def test_the_table_has_a_column_for_each_way_and_for_gloo(examine, capsys):
    with_gloo = passing() | {"gloo": passing(300, 400)["milliseconds"]}
    display._print_gpu_report(examine(with_gloo, passing(90, 80), NOT_AWARE).gpu)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line] == [
        "device path staged staged direct direct Gloo",
        "wait host stream host stream",
        "cases passed passed unavailable unavailable",
        "all-reduce of 25 MiB, ms 100.000 90.000 300.000",
        "broadcast of 25 MiB, ms 100.000 80.000 400.000",
        f"Use {PATH}=staged {WAIT}=stream",
    ]
