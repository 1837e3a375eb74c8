"""What `sync` does with each file on a host."""

import os
import py_compile
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from file_trees import write
from sync_site import Site, contents

from pytorch_mpi.agent.files import manifest
from pytorch_mpi.sync import files

DAY = 24 * 3600


@pytest.fixture
def site(tmp_path, monkeypatch, capfd):
    return Site(tmp_path, monkeypatch, capfd)


def as_the_last_release_did(source, target):
    """It kept no list, and deleted nothing."""
    subprocess.run(["rsync", "-a", "--update", f"{source}/", target], check=True)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def imported(folder, module):
    program = f"import {module}; print({module}.VERSION)"
    done = subprocess.run([sys.executable, "-Sc", program], cwd=folder, capture_output=True)
    return done.stdout.decode().strip() or done.stderr.decode().splitlines()[-1]


def rewrite_unnoticeably(file, text):
    before = file.stat()
    file.write_text(text)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def test_what_a_host_wrote_stays_whatever_the_times_say(site):
    write(site.work, {"sent.pt": "start", "edited.pt": "start"})
    site.sync()
    write(site.there, {"ckpt/state.pt": "rank 1", "sent.pt": "rank 1"})
    os.utime(site.there / "ckpt/state.pt", (1, 1))
    rewrite_unnoticeably(site.there / "edited.pt", "own 1")
    own = contents(site.there)
    write(site.work, dict.fromkeys(own, "rank 0"))
    assert "node2: it keeps its own 'ckpt/state.pt', 'edited.pt', 'sent.pt'" in site.sync()
    assert contents(site.there) == own

    assert "until you delete it" in site.sync("--overwrite")
    assert contents(site.there) == contents(site.work)
    assert site.set_aside() == set(own.items())


def test_a_renamed_folder_is_set_aside_for_a_week_by_both_clocks(site, monkeypatch):
    write(site.work, {"data/cat/1.jpg": "cat", "data/dog/1.jpg": "dog"})
    site.sync()
    (site.work / "data/cat").rename(site.work / "data/kitten")
    assert "node2: set aside 'data/cat/1.jpg' in " in site.sync()
    assert names_in(site.there / "data") == ["dog", "kitten"]
    assert contents(site.there) == contents(site.work)

    (place,) = site.top.glob("node2/home/.local/state/pytorch-mpi/removed/*")
    now = time.time()
    for here, there in [(8, 6), (6, 8), (8, 8)]:
        assert site.set_aside("removed") == {("data/cat/1.jpg", "cat")}
        monkeypatch.setattr(time, "time", lambda: now + here * DAY)  # noqa: B023
        os.utime(place, (now - there * DAY,) * 2)
        site.sync()
    assert site.set_aside("removed") == set()


def test_bytes_that_sync_only_found_equal_are_never_deleted(site):
    for root in (site.work, site.there):
        write(root, {"replaced": "both", "removed": "both"})
    assert "is up to date" in site.sync()
    write(site.work, {"replaced": "new"})
    (site.work / "removed").unlink()
    site.sync()
    assert contents(site.there) == {"replaced": "new"}
    assert site.set_aside() == {("replaced", "both"), ("removed", "both")}


def test_a_host_imports_the_launchers_code_and_no_old_bytecode(site):
    sources = dict.fromkeys(["model/__init__.py", "extra/__init__.py", "same.py"], "VERSION = 1")
    write(site.work, sources)
    site.sync()
    for root in (site.work, site.there):
        for name in sources:
            py_compile.compile(root / name, invalidation_mode=py_compile.PycInvalidationMode(1))
    shutil.rmtree(site.work / "model")
    shutil.rmtree(site.work / "extra")
    write(site.work, {"model.py": "VERSION = 2"})
    rewrite_unnoticeably(site.work / "same.py", "VERSION = 2")
    site.sync()
    for root in (site.work, site.there):
        found = [imported(root, name) for name in ("model", "same", "extra")]
        assert found == ["2", "2", "ModuleNotFoundError: No module named 'extra'"]


def test_an_older_file_a_mode_and_an_edit_within_one_second_are_sent(site):
    write(site.work, dict.fromkeys(["config.yaml", "go.sh", "quick.txt", "lost", "same"], "new"))
    site.sync()
    write(site.work, {"config.yaml": "old"})
    os.utime(site.work / "config.yaml", (1000, 1000))
    (site.work / "go.sh").chmod(0o750)
    rewrite_unnoticeably(site.work / "quick.txt", "now")
    (site.there / "lost").unlink()
    assert "got 4 files" in site.sync()
    assert contents(site.there) == contents(site.work)
    assert (site.there / "go.sh").stat().st_mode & 0o777 == 0o750
    assert site.set_aside() == site.set_aside("removed") == set()


@pytest.mark.parametrize(
    "rules",
    [
        {".gitignore": "runs/\n/runs/a*/.env"},
        {".gitignore": "runs/", ".git/info/exclude": ".env"},
        {".gitignore": "# a * matches anything\n.env\nruns/"},
        {".gitignore": ".env\nruns/**"},
        {".gitignore": "\ufeff*\r\n.env\r\n", "runs/.gitignore": "*"},
        {".git/info/exclude": ".env\n*"},
    ],
)
def test_secrets_stay_back_in_a_folder_that_its_repository_ignores(tmp_path, rules):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    folder = tmp_path / "runs/a [1]*"
    write(folder, {".env": "", "train.py": "", ":(top)x/y": ""})
    write(tmp_path, rules)
    assert sorted(files.of_folder(folder).files) == [":(top)x/y", "train.py"]


@pytest.mark.parametrize("rules", ["src/*\n!src/*.py", "*\n!src/\n!*.py"])
def test_secrets_stay_back_when_the_rules_list_what_is_wanted(tmp_path, rules):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    write(tmp_path, {".gitignore": rules, "src/.env": "", "src/train.py": ""})
    assert files.of_folder(tmp_path / "src").files == ["train.py"]


@pytest.mark.parametrize("then", ["true", "git add . && rm -rf lib/.git"])
def test_a_clone_within_the_folder_is_sent_without_its_secrets(tmp_path, then):
    write(tmp_path, {".gitignore": ".env", "lib/.env": "", "lib/old.py": "", "lib/new.py": ""})
    commit = "git -c user.name=a -c user.email=a@example.org commit --quiet -m first"
    clone = f"(cd lib && git init --quiet && git add old.py && {commit})"
    subprocess.run(f"git init --quiet && {clone} && {then}", shell=True, cwd=tmp_path, check=True)
    assert sorted(files.of_folder(tmp_path).files) == [".gitignore", "lib/new.py", "lib/old.py"]


def test_a_link_among_a_hosts_packages_is_replaced_and_not_followed(site):
    write(site.use_environment(), {"lib/mylib/a.py": "the launcher's"})
    write(source := site.top / "node2/home/mylib", own := {"a.py": "own", "notes.txt": "own"})
    (site.top / "node2/env/lib").mkdir(parents=True)
    (site.top / "node2/env/lib/mylib").symlink_to(source)
    site.sync("--environment")
    assert contents(source) == own
    assert contents(site.top / "node2/env") == {"lib/mylib/a.py": "the launcher's"}


def test_what_is_set_aside_need_not_fit_on_the_home_disk(site):
    write(site.work, {"big": "x" * (2 << 20)})
    site.there.mkdir()
    # A file has the place of the store beside the folder.
    write(site.top / "node2", {".pytorch-mpi-set-aside-0": ""})
    # The lists stay on the usual disk.
    small_home = (
        "mkdir -p ../lists; mount -t tmpfs -o size=1m tmpfs $HOME; cd; ln -s ../lists .cache"
    )
    site.sync(ON_LOGIN=small_home)
    (site.work / "big").unlink()
    site.sync(ON_LOGIN=small_home)
    [(name, text)] = contents(site.there).items()
    assert name.startswith(".pytorch-mpi-set-aside-0/removed/")
    assert len(text) == 2 << 20


def test_a_tracked_folder_may_become_a_link(site):
    write(site.work, {"data/a": "1"})
    subprocess.run("git init --quiet && git add .", shell=True, check=True)
    site.sync()
    (site.work / "data").rename(site.work / "v1")
    (site.work / "data").symlink_to("v1")
    site.sync()
    assert contents(site.there) == {"data": "-> v1", "v1/a": "1"}


def test_what_a_host_wrote_in_a_deleted_folder_stays_and_is_named(site):
    write(site.work, {"train.py": "", "a/edited.py": "", "b/sent": ""})
    site.sync()
    write(site.there, own := {"a/edited.py": "own", "b/made": "own"})
    for name in "ab":
        shutil.rmtree(site.work / name)
    status, said = site.attempt("--sync", "train.py", command="run")
    assert (status, contents(site.there)) == (1, own | {"train.py": ""})
    assert "error: node2: it has 'a/edited.py', which this machine does not" in said
    assert "warning: node2: it keeps the folder 'b', which is gone here" in said


def test_a_file_that_is_now_ignored_is_neither_sent_nor_removed(site):
    write(site.work, {"model.pt": "first"})
    site.sync()
    write(site.work, {"model.pt": "second", ".gitignore": "*.pt"})
    assert "it has an old copy of 'model.pt'" in site.sync()
    assert contents(site.there)["model.pt"] == "first"


def test_one_list_serves_a_folder_and_those_within_it(site, monkeypatch):
    write(site.work, {"a/x": "1", "a b/x": "1", "y": "1"})
    site.sync()
    write(site.work, {"a/x": "2"})
    shutil.rmtree(site.work / "a b")
    write(site.there, {"y": "own"})
    monkeypatch.chdir(site.work / "a")
    site.sync("--overwrite")
    assert contents(site.there) == {"a/x": "2", "a b/x": "1", "y": "own"}
    write(site.work, {"a/x": "3"})
    monkeypatch.chdir(site.work)
    site.sync()
    assert contents(site.there) == {"a/x": "3", "y": "own"}


def test_a_folder_that_a_host_keeps_behind_a_link_is_used(site):
    write(site.work, {"data/old": "1"})
    site.sync()
    (site.there / "data").rename(site.top / "ssd")
    (site.there / "data").symlink_to(site.top / "ssd")
    (site.work / "data/old").rename(site.work / "data/new")
    assert "warning" not in site.sync()
    assert names_in(site.top / "ssd") == ["new"]


def test_hosts_that_share_a_folder_with_each_other_get_it_once(site):
    write(site.work, {"a": "1"})
    shutil.rmtree(site.top / "node3")
    (site.top / "node3").symlink_to("node2")
    site.use_hosts("node2", "node3")
    said = site.sync()
    assert f"node2: {site.work} got 1 file" in said
    assert f"node3: {site.work} is on a shared file system" in said
    assert names_in(site.there) == names_in(site.work) == ["a"]


@pytest.mark.parametrize("moment", ["rsync", "mv"])
def test_what_is_written_during_a_sync_is_not_lost(site, moment):
    write(site.work, {"state": "first"})
    site.sync()
    write(site.work, {"state": "second"})
    hook = f'case "$*" in *--server*|*/work/state) printf late >{site.work}/state ;; esac'
    site.stand_in(f"late/{moment}", f'#!/bin/sh\n{hook}\nexec {shutil.which(moment)} "$@"')
    site.sync(ON_LOGIN=f"PATH={site.top}/late:$PATH")
    expected = {"rsync": ("late", set()), "mv": ("second", {("state", "late")})}[moment]
    assert (contents(site.there)["state"], site.set_aside()) == expected


def test_a_file_that_changes_here_during_a_sync_is_sent_again(site):
    write(site.work, {"log": "first", "gone": ""})
    hook = f"[ $1 = --server ] || {{ echo more >>{site.work}/log; rm {site.work}/gone; }}"
    site.stand_in("bin/rsync", f'#!/bin/sh\n{hook}\nexec {shutil.which("rsync")} "$@"')
    assert "'gone', 'log' changed on this machine during the sync" in site.sync()
    (site.top / "bin/rsync").unlink()
    write(site.work, {"log": "last"})
    site.sync()
    assert contents(site.there) == {"log": "last"}


def test_a_later_releases_list_is_left_alone(site):
    write(site.work, {"a": "1"})
    site.sync()
    file = site.top / "node2/home" / manifest.FOLDER / "node2.manifest"
    file.write_bytes(later := file.read_bytes().replace(b"manifest 1", b"manifest 2"))
    write(site.work, {"a": "2"})
    status, said = site.attempt()
    assert (status, file.read_bytes(), contents(site.there)) == (1, later, {"a": "1"})
    assert "written by a later pytorch-mpi" in said


def test_a_host_of_the_last_release_loses_nothing_and_hides_no_old_file(site):
    old = {"train.py": "", "data/cat/1.jpg": "cat", "gone.py": "", "config.yaml": "old"}
    write(site.work, old | {".gitignore": "*.log"})
    as_the_last_release_did(site.work, site.there)
    write(site.there, {"ckpt/1.pt": "rank 1", "logs/a.log": "ignored"})
    (site.work / "data/cat").rename(site.work / "data/kitten")
    (site.work / "gone.py").unlink()
    write(site.work, {"config.yaml": "new"})
    before = contents(site.there)

    said = site.sync()
    assert contents(site.there) == before | {"data/kitten/1.jpg": "cat"}
    assert "it keeps its own 'config.yaml'" in said
    assert "warning: node2: it has 'ckpt/1.pt', 'data/cat/1.jpg', 'gone.py', which" in said
    status, said = site.attempt("--sync", "train.py", command="run")
    assert status == 1
    assert "error: node2: it has 'data/cat/1.jpg', 'gone.py', which" in said

    write(site.work, {".gitignore": "*.log\nckpt/"})
    site.sync("--overwrite")
    own = {"ckpt/1.pt": "rank 1", "logs/a.log": "ignored"}
    assert contents(site.there) == contents(site.work) | own
    assert names_in(site.there / "data") == ["kitten"]
    assert site.set_aside() == before.items() - contents(site.there).items()
    assert "warning" not in site.sync()


def make_wheel(folder, name, version, module):
    record = f"{name}-{version}.dist-info"
    texts = {
        f"{name}/__init__.py": f"VERSION = {version}",
        f"{name}/{module}.py": "",
        f"{name}/same.py": "",
        f"{record}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{record}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{record}/RECORD": "",
    }
    with zipfile.ZipFile(file := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in texts.items():
            wheel.writestr(path, text)
    return file


def test_after_pip_the_environments_are_equal_and_only_changes_were_sent(site):
    import ensurepip

    (pip,) = Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")
    prefix = site.top / "here/env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    site.use_environment()

    def run_pip(*arguments):
        command = [prefix / "bin/python", pip / "pip", "--isolated", "--disable-pip-version-check"]
        subprocess.run([*command, "--quiet", *arguments], check=True)

    def install(**versions):
        wheels = (make_wheel(site.top, name, n, f"only{n}/a") for name, n in versions.items())
        run_pip("install", "--no-index", *wheels)

    def everything(root):
        return contents(root), {p.relative_to(root) for p in root.glob("lib/**/[!_]*[!c]")}

    install(up=1, down=2, removed=1, same=1)
    site.sync("--environment")
    assert list(site.top.glob("node2/env/lib/*/*/up/__pycache__/same.*.pyc"))
    as_the_last_release_did(prefix, site.top / "node3/env")
    write(site.top / "node3/env", {"envs/other/file": "no package's"})
    before = contents(prefix)
    install(up=2, down=1)
    run_pip("uninstall", "--yes", "removed")

    site.use_hosts("node2", "node3")
    said = site.sync("--environment")
    changed = contents(prefix).items() - before.items()
    assert f"node2: {prefix} got {len(changed)} files" in said
    shutil.move(site.top / "node3/env/envs", site.top)
    for host in ("node2", "node3"):
        assert everything(site.top / host / "env") == everything(prefix)
    preserved = contents(site.top / "node3/home/.local/state/pytorch-mpi/set-aside")
    assert len(preserved) == len(before.items() - contents(prefix).items())


def test_a_sync_with_no_change_reads_no_file_and_starts_no_rsync(site, monkeypatch):
    write(site.use_environment(), {"lib/a.so": "a"})
    write(site.work, {"b": "b"})
    site.sync("--environment")
    for name in ("b2sum", "rsync"):
        noting = f'echo {name} "$*" >>{site.top}/used; exec {shutil.which(name)} "$@"'
        site.stand_in(f"bin/{name}", f"#!/bin/sh\n{noting}")
    monkeypatch.setattr(manifest, "digest_file", None)
    with monkeypatch.context() as patch:
        # Nor does the launcher go through a host's list.
        patch.setattr(manifest, "parse", None)
        assert site.sync("--environment").count("is up to date") == 2
    write(site.there, {"own": ""})
    assert site.sync("--environment").count("is up to date") == 2
    assert set((site.top / "used").read_text().splitlines()) == {"b2sum --length=128"}
