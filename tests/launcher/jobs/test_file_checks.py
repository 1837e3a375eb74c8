"""Which of a program's files and packages `run` compares between the hosts."""

import ast
import contextlib
import io
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from file_trees import write
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.agent import calls, packages
from pytorch_mpi.agent.files import inventory, manifest, own_files, references
from pytorch_mpi.cluster import protocol
from pytorch_mpi.jobs import consistency, file_checks, outputs
from pytorch_mpi.jobs.program import Program

TRAIN = Program(["python", "--", "train.py"], "train.py")


def found_in(folder, command, script=None):
    found = own_files.find(command, script, folder, [], lambda: None)
    return {os.path.relpath(path, folder) for path in found}


class Host:
    """The agent's own code answers. This host's disk is at the job's path while it does."""

    def __init__(self, name, folder, texts):
        self.name, self.connection = name, self
        self.host = SimpleNamespace(login=name, port=None)
        self.disk, self._folder, self._answers = folder.with_name(name), folder, []
        write(self.disk, texts)

    def send(self, request):
        self._folder.rename(self._folder.with_name("away"))
        self.disk.rename(self._folder)
        try:
            with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as said:
                calls.answer(protocol.decode(protocol.encode(request)))
            self._answers += map(protocol.decode, said.buffer.getvalue().splitlines())
        finally:
            self._folder.rename(self.disk)
            self._folder.with_name("away").rename(self._folder)

    def receive(self, _deadline):
        return self._answers.pop(0)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda ours, theirs: (
        Host("desk", tmp_path / "job", ours),
        Host("board", tmp_path / "job", ours | theirs),
    )


def findings(desk, board, program=TRAIN, say=lambda _: None):
    files = file_checks.compare(
        desk, [board], program, [], file_checks.saying_who_reads(say)
    ).hosts[board]
    return [f"{f.severity}: {f.cause}" for f in file_checks.report(desk, board, files, False)]


def outdated(name):
    return [f"fault: it does not have desk's version of {name}"]


def extra(name):
    return [f"fault: it has {name}, which desk does not"]


def own(name):
    return [f"warning: it has its own version of {name}"]


@pytest.mark.parametrize(
    ("command", "script", "first"),
    [
        (["python", "--", "src/train.py"], "src/train.py", []),
        (["python", "src/train.py", "--config=a b.yaml"], None, ["a b.yaml"]),
        (["bash", "go.sh"], None, ["go.sh"]),
        (["sh", "-c", "cd src && python train.py >seen.json"], None, []),
        (["sh", "-c", "PYTHONPATH=src python -m train"], None, []),
        (["python", "-c", "import sys; sys; import src.train"], None, None),
    ],
)
def test_own_files_are_found_without_running_them(tmp_path, command, script, first):
    train = "import os, net.layers\r\ndef f():\r\n    from data import load\r\n    build('zoo.vit')"
    texts = {
        "src/train.py": f"\ufeff{train}",
        "src/net/layers.py": "from ..net import init, broken",
    }
    texts |= {
        "src/net/init.py": b"# coding: latin-1\nimport train # \xe9",
        "src/net/broken.py": "(",
    }
    texts |= {"src/data/__init__.py": "", "src/zoo/vit.py": ""}
    others = {"src/unused.py": "", "a b.yaml": "", "seen.json": "", "src/net/unused.py": ""}
    write(tmp_path, texts | others | {"go.sh": 'python "$(dirname "$0")"/src/train.py'})
    expected = {"src/train.py"} if first is None else {*first, *texts}
    assert found_in(tmp_path, command, script) == expected


NAMES = st.lists(st.sampled_from(["a", "b_1", "important", "from_", "é"]), min_size=1, max_size=3)
STATEMENTS = [
    "import {0}",
    "import {0} as x, {1}",
    "from {0} import {1} as x, {2}",
    "from .{0} import ({1},  # see (this)\n    {2})",
    "from .. import {1}",
    "if x: import {0}; from {1} import\\\n {2}",
    "try:\n\timport {0}  # or import z\nexcept E:\n\tpass",
    "# import (z",
    "x = 'import z'",
]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(STATEMENTS), NAMES, NAMES), max_size=6))
def test_the_patterns_find_the_imports_that_pythons_parser_finds(statements):
    source = "\n".join(form.format(".".join(a), b[0], b[-1]) for form, a, b in statements)
    expected = {
        (getattr(node, "level", 0), ".".join(filter(None, [getattr(node, "module", ""), a.name])))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for a in node.names
    }
    assert set(references.imports(source)) == expected


@pytest.mark.parametrize(
    ("source", "ours", "name"),
    [
        ("", {}, "train.py"),
        ("import model", {}, "model.py"),
        ("import model", {"model.py": "#" * (5 << 20)}, "model.py"),
        ("import zoo", {"zoo/__init__.py": "", "zoo/lazy/__init__.py": ""}, "zoo/lazy/vit.py"),
        ("import_module(f'zoo.{name}')", {}, "zoo/vit.py"),
        ("import_module(name or 'vit')", {}, "vit.py"),
        ("sys.path.insert(0, join(HERE, 'a', 'lib'))\nimport vit", {}, "a/lib/vit.py"),
        ("load('net.yaml')", {"net.yaml": "_target_: zoo.vit.Model"}, "zoo/vit.py"),
        ("@hydra.main(config_path='conf')", {"conf/a/net.yaml": "_target_: vit.Model"}, "vit.py"),
        ("run(['python', 'tools/prepare.py'])", {}, "tools/prepare.py"),
        ("# a note\rimport model", {}, "model.py"),
        ("exec(open(os.path.join('config', 'gpt.py')).read())", {}, "config/gpt.py"),
        ("load(HERE / 'a' / 'b' / 'net.yaml')", {"a/b/net.yaml": "_target_: vit.Model"}, "vit.py"),
        ("open('a.yaml'); open(join(out, 'a.yaml'), 'w')", {"a.yaml": "net: vit.Model"}, "vit.py"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_code_that_differs_is_a_fault_however_it_is_reached(hosts, source, ours, name):
    ours = {"train.py": source, name: ""} | ours
    desk, board = hosts(ours, {name: ours[name] + "\n# edited"})
    assert findings(desk, board) == outdated(name)


@pytest.mark.parametrize(
    ("source", "ours", "name"),
    [
        ("import model", {"model.py": ""}, "model/__init__.py"),
        ("import model", {"model/__init__.py": ""}, "model.py"),
        ("try: import patch\nexcept ImportError: pass", {}, "patch.py"),
        ("if find_spec('patch'): pass", {}, "patch.py"),
        ("from extras.hooks import patch", {}, "extras/hooks.py"),
        ("import random", {}, "random.py"),
        ("import plugins", {"plugins/__init__.py": ""}, "plugins/old.py"),
    ],
)
def test_a_module_that_only_one_host_has_is_a_fault(hosts, source, ours, name):
    desk, board = hosts({"train.py": source} | ours, {name: ""})
    assert findings(desk, board) == extra(name)
    desk.disk, board.disk = board.disk, desk.disk
    assert findings(desk, board) == outdated(name)


def test_what_the_program_does_not_use_may_differ(hosts):
    source = "import wandb, model\nsplit = 'test'\nsave('eval.pt')\nopen('out.json', 'w')"
    ours = {"train.py": source, "model.py": "", "util.py": "", "test.py": "", "out.json": ""}
    theirs = {"test.py": "1", "wandb/run/train.py": "", "eval.py": "", "out.json": "1"}
    assert findings(*hosts(ours, theirs)) == []


def test_the_name_of_a_data_file_leads_to_no_module(hosts):
    ours = {"train.py": "log('eval.log'); load('test.csv')", "eval.py": "", "test.py": ""}
    assert findings(*hosts(ours, {"eval.py": "1", "test.py": "1"})) == []


def test_what_hydra_has_written_beside_its_settings_is_not_compared(tmp_path):
    settings = {"train.py": "@hydra.main(config_path='.')", "a.yaml": "", "db/wandb/b.yaml": ""}
    written = ["runs/1/.hydra/config.yaml", "wandb/run-1/files/config.yaml", ".venv/lib/c.yaml"]
    write(tmp_path, settings | dict.fromkeys(written, ""))
    assert found_in(tmp_path, *TRAIN[:2]) == settings.keys()


def test_a_file_is_output_if_it_is_written_before_it_is_read(tmp_path):
    uses = {
        "written": "echo 2 >written; cat written",
        "appended": "echo 2 >>appended",
        "renamed": "echo 2 >new; mv new renamed",
        "edited": "cat edited; echo 2 >edited",
        "edited_by_sed": "sed -i s/1/2/ edited_by_sed",
        "unused": "true",
    }
    write(tmp_path, dict.fromkeys(uses, "1"))
    found = set()
    with outputs.noting([str(tmp_path / name) for name in [*uses, "absent"]], found):
        subprocess.run(["sh", "-ec", ";".join(uses.values())], cwd=tmp_path, check=True)
    assert {Path(name).name for name in found} == {"written", "appended", "renamed"}


def test_only_the_file_that_differs_is_named_and_not_what_it_imports(hosts):
    ours = {"train.py": "import model", "model.py": "", "util.py": ""}
    assert findings(*hosts(ours, {"model.py": "import util"})) == outdated("model.py")


@pytest.mark.parametrize(
    ("state", "how", "verdict"),
    [
        ("synced", "written", outdated),
        ("unknown", "written", outdated),
        ("changed", "written", own),
        ("unlisted", "written", own),
        ("unlisted", "copied", outdated),
        ("changed", "copied", outdated),
        ("unlisted", "checked out", outdated),
        ("unlisted", "checked out and edited", own),
    ],
)
def test_settings_are_a_fault_unless_the_host_wrote_them(hosts, monkeypatch, state, how, verdict):
    desk, board = hosts({"train.py": "open('a.yaml')", "a.yaml": "lr: 1"}, {"a.yaml": "lr: 2"})
    monkeypatch.setattr(manifest, "states", lambda names: [state] * len(names))
    if how == "copied":
        os.utime(board.disk / "a.yaml", (1e9, 1e9))
    if how.startswith("checked out"):
        commit = "git init; git add .; git -c user.name=a -c user.email=a@b commit -m a"
        subprocess.run(["sh", "-ec", commit], cwd=board.disk, check=True, capture_output=True)
    if how.endswith("edited"):
        write(board.disk, {"a.yaml": "lr: 30"})
    assert findings(desk, board) == verdict("a.yaml")


@pytest.mark.parametrize(
    ("state", "expected"), [("synced", extra("a.json")), ("unlisted", []), ("unknown", [])]
)
def test_settings_that_only_the_host_has_count_if_they_were_sent(
    hosts, monkeypatch, state, expected
):
    monkeypatch.setattr(manifest, "states", lambda names: [state] * len(names))
    desk, board = hosts({"train.py": "exists('a.json')"}, {"a.json": ""})
    # As if a job had written it under another name, and renamed it after a slow fsync.
    os.utime(board.disk / "a.json", (1e9, 1e9))
    assert findings(desk, board) == expected


def test_a_set_up_script_from_elsewhere_counts_as_settings(tmp_path):
    write(tmp_path, {"conda.sh": "", "go.sh": "", "job/rates.sh": ""})
    line = f"source {tmp_path}/conda.sh; . rates.sh; sh {tmp_path}/go.sh"
    found = own_files.find(["bash", "-c", line], None, tmp_path / "job", [], lambda: None)
    kinds = {path.name: own.kind for path, own in found.items()}
    assert kinds == {"conda.sh": "settings", "go.sh": "code", "rates.sh": "code"}


def test_settings_that_a_host_lacks_draw_a_warning(hosts):
    desk, board = hosts({"train.py": "ConfigParser().read('a.ini'); save('out.json')"}, {})
    write(desk.disk, {"a.ini": "", "out.json": ""})
    assert findings(desk, board) == ["warning: it has no a.ini"]


@pytest.mark.parametrize(("state", "verdict"), [("synced", outdated), ("unlisted", own)])
def test_a_host_may_have_its_own_build_but_no_stale_one(hosts, monkeypatch, state, verdict):
    monkeypatch.setattr(manifest, "states", lambda names: [state] * len(names))
    desk, board = hosts({"train.py": "import ops", "ops.so": "new"}, {"ops.so": "old"})
    assert findings(desk, board) == verdict("ops.so")


def test_a_large_library_is_read_once_and_to_its_end_with_progress(hosts, monkeypatch):
    imports = "".join(f"from lib.m{n} import x\n" for n in range(10))
    library = {f"lib/m{n}.py": f"{imports}import os" for n in range(2100)}
    ours = {"train.py": "import lib", "lib/__init__.py": ""} | library
    desk, board = hosts(ours, {"lib/m2099.py": ""})
    counts, said = Counter(), []

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: counts.update([name]) or real(*a, **k))

    for module, name in (own_files, "read"), (os, "scandir"), (os, "stat"), (ast, "parse"):
        count(module, name)
    monkeypatch.setattr(inventory, "_PROGRESS_SECONDS", 0)
    assert findings(desk, board, say=said.append) == outdated("lib/m2099.py")
    assert (counts["read"], counts["scandir"], counts["parse"]) == (2 * len(ours), 2 * 2, 0)
    assert counts["stat"] < 50
    assert said[0] == "comparing the program's files between the hosts; desk is still reading"


def test_a_link_that_leads_back_into_its_package_ends_the_search(tmp_path):
    write(tmp_path, {"app/__init__.py": "", "app/__main__.py": ""})
    (tmp_path / "app/again").symlink_to(".")
    assert found_in(tmp_path, ["python", "-m", "app"]) == {"app/__init__.py", "app/__main__.py"}


def test_packages_are_listed_as_python_would_import_them(tmp_path, monkeypatch, capsysbinary):
    git = {"url": "https://git.example/trl", "vcs_info": {"commit_id": "0123456789abcdef"}}
    editable = {"url": "file:///my%20work/net", "dir_info": {"editable": True}}
    records = ["first/Py_YAML-6.0.dist-info/x", "site/py_yaml-5.0.dist-info/x"]
    records += ["site/six-1.0.dist-info/x", "site/six-2.0-py3.12.egg-info/x"]
    texts = dict.fromkeys([*records, "conda-meta/lib-z-1.3-h0_1.json"], "")
    texts["site/trl-1.dev0.dist-info/direct_url.json"] = json.dumps(git)
    texts["site/net-1.dist-info/direct_url.json"] = json.dumps(editable)
    texts["site/odd-1.dist-info/direct_url.json"] = "[]"
    write(tmp_path, texts)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    python = {"py-yaml": "6.0", "six": "1.0 and 2.0", "trl": "1.dev0 at 0123456789ab"}
    calls.answer(packages.list_packages([str(tmp_path / "first")]))
    assert protocol.decode(capsysbinary.readouterr().out).value == [
        python | {"net": "1", "odd": "1"},
        {"lib-z": "1.3 h0_1"},
    ]
    assert Path("/my work/net/src") in map(Path, packages.find_search_path([]))


def test_hundreds_of_packages_that_differ_take_one_short_line():
    ours = [{"absent": "1", "numpy": "2", "torch": "2"}, {"numpy": "2 a", "same": "1 a"}]
    theirs = [{"numpy": "1", "torch": "1"}, {"numpy": "1 a", "same": "1 a"}]
    theirs[1] |= {f"lib{n}": "1 a" for n in range(300)}
    assert consistency.describe_differences(ours, theirs) == (
        "numpy is 1, not 2; absent is missing, not 1; lib0 is 1 a, not missing; "
        "lib1 is 1 a, not missing; and 298 more"
    )
