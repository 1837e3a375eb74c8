"""mpiforge outside a checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from forge import REPOSITORY, TARGET


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree."""
    copy = tmp_path_factory.mktemp("install") / "repository"
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(None, run(*listing, cwd=REPOSITORY).split("\0")):
        if os.path.lexists(REPOSITORY / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, copy / name, follow_symlinks=False)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=t", "-c", "user.email=t@t.invalid", "commit", "-m.", cwd=copy)
    return copy


@pytest.mark.full
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_driver_carries_the_same_recipes_and_backend(forge, repository, kind):
    pip = (sys.executable, "-m", "pip")
    requirement = f"git+{repository.as_uri()}"
    if kind == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", forge.root, repository)
        (requirement,) = forge.root.glob("*.whl")
    site = forge.root / "site"
    run(*pip, "install", "--no-deps", "--target", site, requirement)

    forge.use_real_recipes()
    fingerprints = (
        "import sys; from pathlib import Path;"
        "from mpiforge.config.variants import load_config;"
        "from mpiforge.machine.selection import select_targets;"
        "from mpiforge.planning.resolve import resolve;"
        "from mpiforge.settings import DATA, Settings;"
        "given = Settings(cache=Path('cache'), targets=sys.argv[1:]), load_config();"
        "packages = resolve(*given, select_targets(*given)).packages;"
        "print(DATA, *(package.draft.fingerprint for package in packages))"
    )
    outside = {"cwd": forge.root, "env": forge.env | {"PYTHONPATH": str(site)}}
    data, *theirs = run(sys.executable, "-c", fingerprints, TARGET, **outside).split()
    inside = {"cwd": forge.root, "env": forge.env | {"PYTHONPATH": str(repository / "driver")}}
    _, *ours = run(sys.executable, "-c", fingerprints, TARGET, **inside).split()
    assert data == str(site / "mpiforge/data")
    assert theirs == ours
    steps = json.loads(run(site / "bin/mpiforge", "plan", "--json", **outside))
    assert [step["package"] for step in steps] == ["ucx", "openmpi", "pytorch-mpi"]

    forge.recipe("app")
    tiny = ("--recipes", forge.recipes, "--variants", "mine.yaml")
    run(site / "bin/mpiforge", "build", *tiny, **outside)
    assert forge.names() == ["app"]
