"""Which files `sync` sends."""

import subprocess
import sys

import pytest
from file_trees import write

from pytorch_mpi.errors import InputError
from pytorch_mpi.sync import files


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
