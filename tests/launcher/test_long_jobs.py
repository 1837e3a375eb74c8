"""What `sync` sends, which files `run` compares, and what its report concludes."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi import cli
from pytorch_mpi.errors import InputError
from pytorch_mpi.hosts import hostfile
from pytorch_mpi.launch import health, mpirun, placement, report
from pytorch_mpi.launch.interfaces import Interface
from pytorch_mpi.sync import files

EVEN = report.RankReport(0, "a", 95, 2, 3, 0, 0)


def write(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


def sent_from(folder):
    return sorted(map(str, files.of_folder(folder).files))


@pytest.mark.parametrize("is_repository", [False, True])
@pytest.mark.parametrize("saved_as", ["{}\n", "\ufeff{}\r\n\r\n"], ids=["plain", "Notepad"])
def test_sync_follows_gitignore_files(tmp_path, is_repository, saved_as):
    names = ["a.log", "kept.log", "runs/x", "src/runs/x", "src/b.tmp", "b.tmp", "lib/c", "lib/d"]
    write(tmp_path, dict.fromkeys([*names, ".ssh/key", "__pycache__/m.pyc"], ""))
    rules = saved_as.format(saved_as[-1:].join(["*.log", "!kept.log", "/runs/"]))
    write(tmp_path, {".gitignore": rules, "src/.gitignore": "*.tmp", "lib/.gitignore": "d"})
    git(tmp_path / "lib", "init")
    if is_repository:
        git(tmp_path, "init")
    found = [name for name in sent_from(tmp_path) if not name.endswith(".gitignore")]
    assert found == ["b.tmp", "kept.log", "lib/c", "src/runs/x"]


@pytest.mark.parametrize("rules", ["*.pem", "*.pem\nwork/"])
def test_the_rules_of_the_repository_above_keep_secrets_back(tmp_path, rules):
    write(tmp_path, {".gitignore": rules, "work/key.pem": "", "work/train.py": ""})
    git(tmp_path, "init")
    assert sent_from(tmp_path / "work") == ["train.py"]


@pytest.mark.parametrize(("prefix", "expected"), [("env", ["a"]), ("..", ["a", "env/b"])])
def test_the_environment_is_not_sent_as_a_part_of_the_folder(
    tmp_path, monkeypatch, prefix, expected
):
    write(tmp_path, {"a": "", "env/b": ""})
    monkeypatch.setattr(sys, "prefix", str(tmp_path / prefix))
    assert sent_from(tmp_path) == expected


def test_a_home_folder_is_not_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    for folder in (tmp_path, tmp_path / "me"):
        with pytest.raises(InputError, match="whole home folder"):
            files.of_folder(folder)


@pytest.mark.parametrize(
    ("left", "ranks", "expected"),
    [("a\nb\nc", 4, 3), ("a\nb\nc", 3, 3), ("a\nb\nc", 8, 6), ("a:4\nb:4\nc:1", 10, 9)],
)
def test_after_one_of_four_hosts_is_lost_no_other_is_crowded(left, ranks, expected):
    assert placement.ranks_left(hostfile.parse(left, "file"), [1, 1, 1], ranks, 4) == expected


@pytest.mark.parametrize(
    ("names", "wifi", "expected"),
    [("aa", "10.0.0.9", "a"), ("ab", "10.0.1.9", "10.0.0.0/24"), ("ab", "10.0.0.9", "")],
)
def test_mpiruns_network_never_comes_to_two_interfaces(names, wifi, expected):
    ends = tuple(Interface(name, f"10.0.0.{n}", "10.0.0.0/24") for n, name in enumerate(names, 1))
    others = [[], [Interface("wlan", wifi, "")]]
    machines = [
        SimpleNamespace(interfaces=[end, *more]) for end, more in zip(ends, others, strict=True)
    ]
    assert mpirun.name_in_one_word(ends, machines) == expected


def test_a_jetsons_health_is_that_since_the_job_began(tmp_path):
    thermal, events = "sys/class/thermal", "sys/class/hwmon/hwmon3/oc3_event_cnt"
    modes = "# < POWER_MODEL ID=1 NAME=OLD >\n< POWER_MODEL ID=10 NAME=MAXN >\n"
    board = {"etc/nvpmodel.conf": modes + "< POWER_MODEL ID=1 NAME=15W >", events: "40\n"}
    board["var/lib/nvpmodel/status"] = "pmode:0001 fmode:quiet"
    for n, (kind, state) in enumerate([("pwm-fan", "3"), ("devfreq-17000000.gpu", "0")]):
        board |= {f"{thermal}/cooling_device{n}/type": kind}
        board |= {f"{thermal}/cooling_device{n}/cur_state": state}
    write(
        tmp_path,
        board | {f"{thermal}/thermal_zone{n}/temp": t for n, t in enumerate(["71500", ""])},
    )
    log = health.HealthLog(tmp_path)
    assert log.sample() == ("15W", 71.5, 0, 0)
    write(tmp_path, {events: "47", f"{thermal}/thermal_zone0/temp": "60000"})
    write(tmp_path, {f"{thermal}/cooling_device1/cur_state": "2"})
    mode, celsius, throttled, count = log.sample()
    assert (mode, celsius, throttled > 0, count) == ("15W", 71.5, True, 7)
    assert health.HealthLog(tmp_path / "absent").sample() == (None,) * 4


@pytest.mark.parametrize(
    ("first", "second", "circumstances", "advice"),
    [
        ({}, {}, {}, "computed for 95% of the time. More or faster boards"),
        ({}, {"power_mode": "15W"}, {}, "computed for 95% of the time. Raise the power mode of b"),
        ({"computing_seconds": 55, "waiting_seconds": 42}, {}, {}, "rank 1, on b, for 40%"),
        ({"waiting_seconds": 42}, {"overcurrent_events": 900}, {}, "power supply of b"),
        ({"waiting_seconds": 42}, {"waiting_seconds": 40}, {}, "waited for each other in turn"),
        ({"transferring_seconds": 90}, {}, {"is_wireless": True}, "by cable"),
        ({"transferring_seconds": 90}, {}, {"compression": "off"}, "Unset PYTORCH_MPI_COMP"),
        ({"transferring_seconds": 90}, {}, {"compression": "int8"}, "Accumulate gradients"),
    ],
)
def test_the_advice_is_for_the_largest_loss(first, second, circumstances, advice):
    ranks = [replace(EVEN, **first), replace(EVEN, rank=1, host="b", **second)]
    assert advice in report.advise(ranks, report.Circumstances(**circumstances))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.integers(0, 100)] * 3), max_size=5))
def test_any_times_get_advice_and_the_slowest_has_waited_least(times):
    ranks = [report.RankReport(rank, "a", *each, 0, 0) for rank, each in enumerate(times)]
    assert report.advise(ranks, report.Circumstances()).endswith(".")
    if slowest := report.find_slowest(ranks):
        assert slowest.waiting_seconds == min(waiting for _, waiting, _ in times)
        assert slowest.waiting_seconds < max(waiting for _, waiting, _ in times)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --min-hosts 2 true", "--min-hosts is 2, and the job has only 1"),
        ("run --report-json absent/r.json true", "cannot write the report"),
        ("sync", "Name a file: pytorch-mpi sync --hostfile FILE"),
    ],
)
def test_wrong_options_are_refused_before_anything_starts(capsys, words, message):
    assert cli.main(words.split()) == 2
    assert message in capsys.readouterr().err
