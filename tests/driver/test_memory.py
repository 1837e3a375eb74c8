"""Jobs from memory, and builds that run out of it, under a real cgroup limit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from forge import wait_for
from hypothesis import given
from hypothesis import strategies as st

from mpiforge.machine import capacity

MIB = 1 << 20
CAP = 600 * MIB


@pytest.fixture
def capped():
    """The start of a command line that runs the rest in a cgroup with CAP bytes and no swap."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in own:
        parent = Path(f"/sys/fs/cgroup/memory{own['memory']}")
        limits = {"memory.limit_in_bytes": CAP, "memory.swappiness": 0}
    else:
        # A group that holds processes cannot pass its memory on to groups inside it.
        parent = Path(f"/sys/fs/cgroup{own['']}").parent
        limits = {"memory.max": CAP, "memory.swap.max": 0}
    group = parent / f"mpiforge-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"this user cannot make a cgroup: {error}")
    try:
        if not all((group / name).exists() for name in limits):
            pytest.skip("this user's cgroups have no memory controller")
        for name, value in limits.items():
            (group / name).write_text(str(value))
        yield ["sh", "-c", 'echo $$ > "$0"; exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


def hungry_recipe(forge, mebibytes):
    """Two files, for each of which GCC holds that much memory for a while."""
    forge.recipe("big", script='make -j"$CPU_COUNT" -f "$RECIPE_DIR/Makefile" a.o b.o')
    blanks = f"head -c {mebibytes}M /dev/zero | tr '\\0' ' '"
    rule = f"%.o:\n\t({blanks}; sleep 2; echo 'int x;') | gcc -x c -c - -o $@\n"
    (forge.recipes / "big/Makefile").write_text(rule)


@pytest.mark.full
def test_a_compiler_killed_for_memory_is_retried_with_fewer_jobs(forge, capped):
    hungry_recipe(forge, 300)
    done = forge.run("build", "--jobs", 2, wrapper=capped)
    assert "big ran out of memory with 2 jobs; going on with 1" in done.stderr
    log = next(forge.root.glob("build/logs/*/big.log")).read_text()
    assert "Killed signal terminated program cc1" in log
    assert forge.names() == ["big"]


@pytest.mark.full
def test_a_build_that_does_not_fit_with_one_job_says_what_it_needs(forge, capped):
    hungry_recipe(forge, 700)
    message = forge.error("build", "--jobs", 2, wrapper=capped, status=1)
    assert "big 1.0 ran out of memory, even with one job" in message
    assert 400 < int(message.split("needs more than ")[1].split(" MiB")[0]) < 600
    assert forge.names() == []


def test_a_known_need_over_the_cap_stops_before_any_build(forge, capped):
    forge.recipe("small")
    forge.recipe("big", needs=["small"], extra={"memory": "900 GiB"})
    message = forge.error("build", wrapper=capped, status=1)
    assert "big 1.0 needs 900.0 GiB of memory, even with one job" in message
    assert " MiB is free" in message
    assert forge.names() == []


def test_the_cap_sets_the_jobs(forge, capped):
    forge.recipe("app", script='test "$CPU_COUNT" = 1', extra={"memory_per_job": "400 MiB"})
    forge.run("build", wrapper=capped)
    assert forge.names() == ["app"]


def test_another_failure_is_not_retried(forge):
    forge.recipe("app", script="echo 'error: no such thing'; false")
    done = forge.run("build", "--jobs", 4, status=1)
    assert done.stderr.count("start  build app") == 1
    assert "memory" not in done.stderr


def test_another_programs_death_for_memory_does_not_hide_a_compile_error(forge, capped):
    started, killed = forge.root / "started", forge.root / "killed"
    wait = f"touch {started}; until test -e {killed}; do sleep 0.1; done"
    forge.recipe("app", script=f"{wait}; echo 'a.c:3:1: error: no such type'; false")
    driver = forge.start("build", "--jobs", 1)
    wait_for(started.exists)
    hog = subprocess.run([*capped, sys.executable, "-c", f"b'x' * {2 * CAP}"])
    killed.touch()
    _, said = driver.communicate(timeout=120)
    assert (hog.returncode, driver.returncode) == (-9, 1)
    assert "| a.c:3:1: error: no such type" in said
    assert "memory" not in said


def test_any_program_of_the_build_that_is_killed_for_memory_counts(forge, capped):
    forge.recipe("big", script=f"{sys.executable} -c \"b'x' * {2 * CAP}\"")
    assert "ran out of memory" in forge.error("build", "--jobs", 1, wrapper=capped, status=1)


def machine(root, files):
    files = {"proc/meminfo": "MemAvailable:    8388608 kB\nSwapFree:   1024 kB\n", **files}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return capacity.measure(root)


def test_without_cgroups_the_machine_sets_the_limits(tmp_path):
    cores = len(os.sched_getaffinity(0))
    assert machine(tmp_path, {}) == capacity.Capacity(cores, 8192 * MIB, MIB)


def test_a_parent_groups_limit_binds_and_cached_files_count_as_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/user.slice/build\n",
        "sys/fs/cgroup/user.slice/build/memory.max": "max\n",
        "sys/fs/cgroup/user.slice/build/cpu.max": "max 100000\n",
        "sys/fs/cgroup/user.slice/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/user.slice/memory.max": 1000 * MIB,
        "sys/fs/cgroup/user.slice/memory.current": 900 * MIB,
        "sys/fs/cgroup/user.slice/memory.stat": f"active_file {MIB}\ninactive_file {499 * MIB}\n",
    }
    assert machine(tmp_path, files) == capacity.Capacity(1, 600 * MIB, MIB)


def test_a_container_on_cgroup_1_finds_its_limits_at_the_mount(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2048 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 48 * MIB,
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    }
    assert machine(tmp_path, files) == capacity.Capacity(1, 2000 * MIB, MIB)


@given(st.integers(1, 256), st.integers(0, 1 << 40), st.integers(1, 1 << 34))
def test_jobs_are_the_most_that_fit_and_at_least_one(cores, memory, per_job):
    jobs = capacity.Capacity(cores, memory, swap=1 << 40).jobs(per_job)
    assert 1 <= jobs <= cores
    assert jobs == 1 or jobs * per_job <= memory
    assert jobs == cores or (jobs + 1) * per_job > memory
