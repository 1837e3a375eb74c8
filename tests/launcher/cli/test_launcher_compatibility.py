"""What commit 730aa2d released of `pytorch-mpi`. Add to these values, and change none.

Only the standard library is loaded, and a stand-in takes mpirun's place. What needs PyTorch, such
as the benchmark's JSON, is held by tests/backend/test_bench.py.
"""

import json
import os
import pkgutil
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

import pytorch_mpi
from pytorch_mpi import settings

BACKEND = Path(pytorch_mpi.__file__).parents[1]

STARTER = "import sys; sys.path[:] = filter(None, sys.path); from {} import main; main()"
# As `run -n 2 --dry-run show.py 'a b'` printed it.
STORED_LINE = (
    "{mpirun} -n 2 --allow-run-as-root --host node1:2 --map-by slot:oversubscribe --bind-to none"
    " --mca pml ob1 -x MASTER_ADDR=127.0.0.1 -x MASTER_PORT=23456 -x PYTORCH_MPI_JOB {python} -c"
    " 'import sys; sys.path[:] = filter(None, sys.path); from pytorch_mpi.launch.rank import main;"
    " main()' 127.0.0.1 +{python} +-- +show.py '+a b'"
)
MPIRUN = """
import os, subprocess, sys
words = sys.argv[1:]
if words == ["--version"]:
    print("mpirun (Open MPI) 5.0.11")
    sys.exit()
ranks, variables = words[words.index("-n") + 1], dict(os.environ)
while words[0].startswith("-"):
    if words[0] == "-x" and "=" in words[1]:
        variables.update([words[1].split("=", 1)])
    del words[: {"--allow-run-as-root": 1, "--mca": 3}.get(words[0], 2)]
for rank in map(str, range(int(ranks))):
    place = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": ranks, "LOCAL_SIZE": ranks}
    place = {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
    if status := subprocess.call(words, env=variables | place):
        sys.exit(status)
"""
SHOW = "import json, os, sys; print(json.dumps({**os.environ, 'argv': sys.argv[1:]}))"


@pytest.fixture
def shell(tmp_path):
    """Run a line as a user would, in a folder with a script and a host file for this machine."""
    programs = tmp_path / "bin"
    programs.mkdir()
    (tmp_path / "mpirun.py").write_text(MPIRUN)
    for name, start in {"mpirun": tmp_path / "mpirun.py", "pytorch-mpi": "-mpytorch_mpi"}.items():
        command = shlex.join([sys.executable, "-S", str(start)])
        (programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (programs / name).chmod(0o755)
    (tmp_path / "show.py").write_text(SHOW)
    (tmp_path / "hosts").write_text("localhost slots=3\n")
    variables = {"PATH": f"{programs}:/usr/bin:/bin", "PYTHONPATH": str(BACKEND)}

    def run(line, status=0):
        done = subprocess.run(
            ["sh", "-c", line],
            cwd=tmp_path,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def column(done, name):
    return [json.loads(line).get(name) for line in done.stdout.splitlines()]


def test_a_stored_dry_run_line_still_runs(shell):
    done = shell(STORED_LINE.format(mpirun="mpirun", python=shlex.quote(sys.executable)))
    assert column(done, "argv") == [["a b"]] * 2
    assert column(done, "RANK") == column(done, "LOCAL_RANK") == ["0", "1"]
    assert column(done, "WORLD_SIZE") == column(done, "LOCAL_WORLD_SIZE") == ["2", "2"]
    assert column(done, "GROUP_RANK") == ["0", "0"]


@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ("-n 2 show.py", 2),
        ("-np 2 -- show.py", 2),
        ("--hostfile hosts -m show", 3),
        ("-n 1 --network 127.0.0.0/8 --transport tcp --module show", 1),
    ],
)
def test_runs_flags_and_the_variables_of_its_ranks(shell, words, ranks):
    done = shell(f"A=1 PYTORCH_MPI_LOG=1 pytorch-mpi run -x A --env B=2 {words} -n 9")
    assert column(done, "RANK") == [str(rank) for rank in range(ranks)]
    expected = {"argv": ["-n", "9"], "A": "1", "B": "2", "PYTORCH_MPI_LOG": "1"}
    for name, value in (expected | {"MASTER_ADDR": "127.0.0.1"}).items():
        assert column(done, name) == [value] * ranks
    for name in ("MASTER_PORT", "PYTORCH_MPI_JOB"):
        [shared] = set(column(done, name))
        assert shared


@pytest.mark.parametrize("ranks", ["-n 2", "-np 2"])
def test_benchs_flags_reach_the_module_that_dry_run_names(shell, ranks):
    own = "--operations=reduce --dtypes=int8 --sizes=4096 --device=cuda --backend=gloo --samples=3"
    launch = f"{ranks} --hostfile hosts --network lo --transport ucx -x A=1 --env B=2 --dry-run"
    line = shell(f"pytorch-mpi bench {launch} {own} --json").stdout
    for part in (" -n 2 ", " --mca pml ucx ", " -x A ", " -x B "):
        assert part in line
    command = [sys.executable, "-c", STARTER.format("pytorch_mpi.bench.__main__")]
    command += [*own.split(), "--json"]
    assert shlex.split(line)[-len(command) :] == [f"+{word}" for word in command]


def test_an_mpirun_that_ends_with_status_0_but_has_run_nothing_is_not_believed(shell):
    lazy = """echo 'print("mpirun (Open MPI) 5.0.11")' >mpirun.py"""
    done = shell(f"{lazy}; pytorch-mpi run -n 1 show.py", 1)
    assert "error: mpirun has ended before the ranks did" in done.stderr


@pytest.mark.parametrize("line", ["{} <lines", "cat lines | {}"])
def test_a_restarted_job_reads_its_input_from_the_start(shell, line):
    job = "[ $TORCHELASTIC_RESTART_COUNT = 2 ] && exec cat; head -c 70000 >/dev/null; exit 1"
    run = f"pytorch-mpi run -n 1 --max-restarts 2 sh -c '{job}'"
    done = shell(f"seq 50000 >lines; {line.format(run)}")
    assert done.stdout.split() == [str(n) for n in range(1, 50_001)]


def test_a_job_is_not_restarted_with_a_part_of_its_input(shell):
    run = "pytorch-mpi run -n 1 --max-restarts 1 sh -c 'wc -c; exit 7'"
    done = shell(f"head -c 70000000 /dev/zero | {run}", 7)
    assert done.stdout == "70000000\n"
    assert "error: the job cannot be restarted, since it has read over 64 MiB" in done.stderr


def test_a_rank_without_its_agent_does_not_run_without_its_variables(shell):
    line = STORED_LINE.format(mpirun="mpirun", python=shlex.quote(sys.executable))
    done = shell(f"PYTORCH_MPI_JOB=gone {line}", 1)
    assert (done.stdout, "its variables are missing" in done.stderr) == ("", True)


def test_the_json_of_hosts(shell):
    listing = json.loads(shell("pytorch-mpi hosts --json hosts").stdout)
    assert listing == [{"host": "localhost", "slots": 3}]


def test_doctors_flags_and_json(shell, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/torch.py").write_text("raise ImportError('broken on purpose')")
    path = shlex.quote(f"{BACKEND}{os.pathsep}{tmp_path / 'broken'}")
    flags = f"--hostfile hosts --network lo --transport tcp -x A=1 --env PYTHONPATH={path}"
    report = json.loads(shell(f"pytorch-mpi doctor {flags} --timeout 100 --json", 1).stdout)
    assert report.keys() >= {"healthy", "observations", "findings"}
    assert report["healthy"] is False
    assert report["observations"][0].keys() >= {"host", "check", "result"}
    [fault] = [finding for finding in report["findings"] if finding["severity"] == "fault"]
    assert fault.keys() >= {"host", "check", "cause", "remedy", "severity"}
    assert (fault["host"], fault["check"]) == ("localhost", "PyTorch")
    assert "broken on purpose" in fault["cause"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("pytorch-mpi", 2, "COMMAND"),
        ("pytorch-mpi run -n 0 show.py", 2, "'0' is not a valid number"),
        ("pytorch-mpi run absent.py", 2, "neither a file nor a program"),
        ("pytorch-mpi hosts absent", 2, "cannot read the host file"),
        ("pytorch-mpi bench --sizes 0", 2, "not a size"),
        ("rm bin/mpirun; PATH=bin pytorch-mpi run show.py", 1, "there is no mpirun"),
        ("pytorch-mpi run -n 1 sh -c 'echo failed >&2; exit 7'", 7, "failed"),
    ],
)
def test_exit_codes(shell, line, status, message):
    assert message in shell(line, status).stderr


@pytest.mark.parametrize(
    ("variable", "value", "setting", "default", "chosen"),
    [
        ("PYTORCH_MPI_CHUNK_BYTES", "16", "chunk_bytes", None, 16),
        ("PYTORCH_MPI_CHUNK_BYTES", "1073741824", "chunk_bytes", None, 1 << 30),
        ("PYTORCH_MPI_CHUNK_BYTES", "auto", "chunk_bytes", None, None),
        ("PYTORCH_MPI_DEVICE_PATH", "direct", "device_path", "staged", "direct"),
        ("PYTORCH_MPI_DEVICE_PATH", "staged", "device_path", "staged", "staged"),
        ("PYTORCH_MPI_LOG", "1", "log", False, True),
        ("PYTORCH_MPI_LOG", "0", "log", False, False),
    ],
)
def test_variables_and_their_defaults(monkeypatch, variable, value, setting, default, chosen):
    monkeypatch.delenv(variable, raising=False)
    assert getattr(settings.read(), setting) == default
    monkeypatch.setenv(variable, value)
    assert getattr(settings.read(), setting) == chosen


@pytest.mark.parametrize(
    ("variable", "values"),
    [("PYTORCH_MPI_BACKEND", ["pytorch-mpi", "builtin"]), ("PYTORCH_MPI_SHARED_MEMORY", "01")],
)
def test_variables_that_are_switches(monkeypatch, variable, values):
    for value in values:
        monkeypatch.setenv(variable, value)
        settings.read()
        assert settings.wants_builtin_backend() == (value == "builtin")
    monkeypatch.setenv(variable, "other")
    with pytest.raises(ValueError, match=variable):
        settings.read()


def test_entry_points_and_public_functions(shell):
    project = tomllib.loads((BACKEND / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["pytorch-mpi"] == "pytorch_mpi.cli:main"
    assert project["entry-points"]["torch.backends"]["pytorch_mpi"] == "pytorch_mpi:register"
    assert "register" in pytorch_mpi.__all__
    assert pkgutil.resolve_name("pytorch_mpi.cli:main")(["hosts", os.devnull]) == 2
    # With no PyTorch to load, it gets as far as importing it, and only warns.
    register = [sys.executable, "-Sc", "import pytorch_mpi; pytorch_mpi.register()"]
    assert "No module named 'torch'" in shell(shlex.join(register)).stderr
