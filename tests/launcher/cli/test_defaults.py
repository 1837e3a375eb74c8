"""pytorch-mpi.toml."""

import re
from pathlib import Path

import pytest
from file_trees import write

from pytorch_mpi import cli
from pytorch_mpi.cli import defaults, parser

LOCAL, USERS = "work/pytorch-mpi.toml", ".config/pytorch-mpi.toml"
# Users have such files. Add to it, and change nothing.
FIRST_VERSION = """\
hostfile = "hosts"
backend = "mpi"
max-restarts = 2
env = ["HF_*"]

[run]
sync = true
share = "runs"
ranks = 4

[bench]
backend = "gloo"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    write(tmp_path, {"work/train.py": ""})
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "SLURM_JOB_NODELIST", "SLURM_NODELIST", "PBS_NODEFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path


def parsed(line, *names):
    options = parser.parse(line.split())
    return [getattr(options, name) for name in names]


@pytest.mark.parametrize(
    "saved",
    [
        FIRST_VERSION.encode(),
        FIRST_VERSION.replace("\n", "\r\n").encode("utf-8-sig"),
        FIRST_VERSION.encode("utf-16"),
        FIRST_VERSION.replace("max-r", "Max_R").replace("[run]", "[Run]").encode(),
    ],
    ids=["plain", "Notepad", "PowerShell", "other spelling"],
)
def test_each_command_takes_the_keys_that_it_has(home, saved):
    (home / ".config").mkdir()
    (home / USERS).write_bytes(saved)
    names = "hostfile", "backend", "max_restarts", "env", "sync", "share", "ranks"
    hosts = home / ".config/hosts"
    assert parsed("run a", *names) == [hosts, "mpi", 2, ["HF_*"], True, [Path("runs")], 4]
    assert parsed("bench", "backend", "ranks") == ["gloo", None]
    assert parsed("collect a", "hostfile") == parsed("hosts", "hostfile") == [hosts]


def test_the_command_line_and_an_allocation_come_first(home, monkeypatch):
    write(home, {USERS: FIRST_VERSION})
    line = "run --no-sync --hostfile h -x A a"
    assert parsed(line, "sync", "hostfile", "env") == [False, Path("h"), ["HF_*", "A"]]
    assert parsed("run --no-config a", "hostfile", "share") == [None, []]
    monkeypatch.setenv("SLURM_JOB_NODELIST", "node1")
    assert parsed("run a", "hostfile", "max_restarts") == [None, 2]


def test_the_users_file_fills_in_unless_the_current_folders_names_other_hosts(home):
    write(home, {USERS: FIRST_VERSION, LOCAL: "max-restarts = 9"})
    assert parsed("run a", "max_restarts", "hostfile") == [9, home / ".config/hosts"]
    write(home, {LOCAL: 'hostfile = "~/others"'})
    assert parsed("run a", "hostfile", "env", "share") == [home / "others", [], []]


@pytest.mark.parametrize("words", [["sync"], ["sync", "--model"], ["collect"], ["run", "--share"]])
def test_an_empty_word_does_not_mean_the_current_folder(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        parser.parse([*words, ""])
    assert "it is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('hostfiel = "h"', "the key 'hostfiel' is no option.*Did you mean hostfile"),
        ("[sync]\ngrace = 3", "the key 'sync.grace' is no option"),
        ("dry-run = true", "the key 'dry-run' is no option"),
        ('sync = "yes"', "the key 'sync' is neither true nor false"),
        ("grace = -1", "the key 'grace' has a wrong value.*from 0 to"),
        ("grace = true", "the key 'grace' needs one text or whole number"),
        ('transport = "udp"', "the key 'transport' has a wrong value.*tcp, ucx"),
        ("[launch]", "the table 'launch' is no command"),
        ("hostfile = hosts", "cannot read .*line 1"),
        pytest.param("#" * 70_000, "cannot read .*64 KiB", id="large"),
        ('env = ["HF_TOKEN"]', "the key 'env' cannot be set in the current folder's file"),
        ('[run]\nShare = "."', "the key 'run.Share' cannot be set"),
        ('[serve]\nhost = "0.0.0.0"', "the key 'serve.host' cannot be set"),
        ("overwrite = true", "the key 'overwrite' cannot be set"),
        ('report_json = "~/.bashrc"', "the key 'report_json' cannot be set"),
    ],
)
def test_a_mistake_is_named_with_its_key_and_stops_no_stop(home, capsys, text, message):
    write(home, {LOCAL: text})
    assert cli.main(["run", "train.py"]) == 2
    said = capsys.readouterr().err
    assert re.search(message, said, re.DOTALL) and str(home / LOCAL) in said
    assert cli.main(["jobs"]) == 0


def test_each_option_is_known_to_be_safe_in_a_strangers_file_or_is_kept_from_it():
    """A new option fails this, until someone has decided."""
    safe = """hostfile network transport ranks backend sync max_restarts min_hosts lost_after grace
        report report_link gradients port
        detach name tag_output stdin timeout operations dtypes sizes device samples"""
    _, commands = parser.make_parser()
    options = {action.dest for command in commands.values() for action in command._actions}
    assert options == {*safe.split(), *defaults.ONLY_THE_USERS, *defaults.NO_DEFAULTS}
