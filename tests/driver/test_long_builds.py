"""What is checked before a long build, and what is shown during it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiforge.building import logs
from mpiforge.cli.meter import Meter
from mpiforge.machine import power


@pytest.mark.parametrize(
    ("extra", "status", "said"),
    [
        ({"disk": "900000 GiB"}, 1, "big 1.0 needs 900000.0 GiB of disk"),
        ({"system_files": {"cuDNN": "/no/*/cudnn.h"}}, 1, "needs cuDNN, which is not installed"),
        ({"memory_per_job": "plenty"}, 2, "extra.memory_per_job is not a size: plenty"),
        ({"memory_per_job": "0 GiB"}, 2, "extra.memory_per_job is not a size: 0 GiB"),
    ],
)
def test_what_a_later_package_lacks_stops_the_first(forge, extra, status, said):
    forge.recipe("small")
    forge.recipe("big", needs=["small"], extra=extra)
    assert said in forge.error("build", status=status)
    assert not list(forge.root.glob("build/logs/*/*.log"))


def test_demands_that_are_met_let_the_build_start(forge):
    extra = {"disk": "1mb", "memory": "1 MiB", "system_files": {"a shell": "/no/sh /bin/s?"}}
    forge.recipe("app", extra=extra)
    forge.run("build")
    assert forge.names() == ["app"]


def test_an_optional_recipe_is_built_only_when_named(chain):
    chain.recipe("extra", needs=["zlow"], extra={"optional": True})
    assert [name for name, _ in chain.actions()] == ["zlow", "mid", "app"]
    assert [name for name, _ in chain.actions("extra")] == ["zlow", "extra"]


def board(root, current, names):
    (root / "etc").mkdir()
    (root / "var/lib/nvpmodel").mkdir(parents=True)
    lines = [f"< POWER_MODEL ID={number} NAME={name} >" for number, name in enumerate(names)]
    text = "\n".join(["# < POWER_MODEL ID=9 NAME=MAXN_SUPER >", *lines, "< PM_CONFIG DEFAULT=1 >"])
    (root / "etc/nvpmodel.conf").write_text(text)
    (root / "var/lib/nvpmodel/status").write_text(f"pmode:{current:04} fmode:quiet")
    return power.advice(root)


@pytest.mark.parametrize(
    ("current", "names", "best"),
    [
        (2, ["MAXN", "MODE_15W", "MODE_30W", "MODE_50W"], 0),
        (1, ["15W", "25W", "MAXN_SUPER", "7W"], 2),
        (1, ["15W", "7W"], 0),
        (0, ["MODE_20W_2CORE", "MODE_15W_6CORE", "MODE_20W_6CORE"], 2),
    ],
)
def test_a_low_power_mode_names_the_command_that_raises_it(tmp_path, current, names, best):
    advice = board(tmp_path, current, names)
    assert f"power mode {names[current]}," in advice
    assert f"`sudo nvpmodel -m {best}`" in advice


def test_the_highest_power_mode_and_other_machines_get_no_advice(tmp_path):
    assert power.advice(tmp_path) is None
    assert board(tmp_path, 0, ["15W", "7W"]) is None


@given(st.integers(0, 3000), st.integers(3, 60))
def test_time_left_follows_the_pace_after_the_cached_steps(cached, seconds_per_step):
    meter, total = Meter(), cached + 1500
    for done in range(cached + 1):
        meter.read(f"[{done}/{total}] Building CXX object a.o", 0)
    for step in range(1, 301):
        meter.read(f"[{cached + step}/{total}] Building CXX object b.o", step * seconds_per_step)
        meter.read("b.cpp:1: warning: [3/4] of it", step * seconds_per_step)
    hours, minutes = divmod(1200 * seconds_per_step // 60, 60)
    assert str(meter) == f"step {cached + 300:,} of {total:,}, about {hours} h {minutes} min left"


def test_time_left_is_right_soon_after_a_resume():
    meter = Meter()
    for done in range(1300):
        meter.read(f"[{done}/1940] from the cache", done / 100)
    for step in range(1, 41):
        meter.read(f"[{1300 + step}/1940] compiled", 13 + 3 * step)
    assert str(meter) == "step 1,340 of 1,940, about 30 min left"


def test_no_time_is_guessed_from_the_first_moments():
    meter = Meter()
    assert str(meter) == ""
    meter.read("[1/900] a", 0)
    meter.read("[50/900] b", 1)
    assert str(meter) == "step 50 of 900"


def test_cmakes_banner_is_not_quoted_as_a_cause_and_makes_complaint_is():
    lines = [
        "-- ******** Summary ********",
        "*** Startup tests",
        "make: *** No rule",
        "Script failed with status 2",
    ]
    assert logs.excerpt(lines) == lines[2:]
