"""Builds the real stack, installs it with real conda, and runs it as an ordinary user would."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import readme

from mpiforge.base import tools
from mpiforge.settings import default_cache


def driver(*arguments):
    command = [sys.executable, "-m", "mpiforge", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="session")
def mpiforge():
    return driver


@pytest.fixture(scope="session")
def records():
    return {record["package"]: record for record in driver("build")}


@pytest.fixture(scope="session")
def prefix(records):
    """What the README's conda commands install from a copy of the channel; the copy then goes."""
    cache = Path(os.environ.get("MPIFORGE_CACHE") or default_cache())
    conda = tools.provision("conda-build", cache).with_name("conda")
    # Not pytest's folder, which only its owner can enter.
    with tempfile.TemporaryDirectory(prefix="mpiforge-stack-") as scratch:
        home = Path(scratch)
        home.chmod(0o755)
        shutil.copytree(os.environ.get("MPIFORGE_CHANNEL", "channel"), home / "channel")
        (home / ".condarc").write_text("channels: [conda-forge]\n")
        env = os.environ | {"HOME": scratch, "CONDA_PKGS_DIRS": str(cache / "conda-packages")}
        env |= {"CONDA_ENVS_PATH": scratch, "CONDA_ALWAYS_YES": "1", "CONDA_QUIET": "1"}
        commands = f"""
            eval "$({conda} shell.bash hook)"
            {readme.block("conda install")}
            conda install mpi4py"""
        subprocess.run(["bash", "-ec", commands], cwd=home, env=env, check=True)
        shutil.rmtree(home / "channel")
        shutil.copy(readme.REPOSITORY / "examples/all_reduce.py", home)
        yield home / "mpi"


@pytest.fixture
def run(prefix):
    """Run a command without root, and with no variable but PATH."""
    user = {}
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def run_command(*command):
        env = {"PATH": f"{prefix}/bin:/usr/bin:/bin"}
        options = {"capture_output": True, "text": True, "timeout": 600, **user}
        done = subprocess.run(command, cwd=prefix.parent, env=env, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run_command
