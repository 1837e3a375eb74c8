"""pixiw, on machines that have little."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import servers
from forge import REPOSITORY

from mpiforge.planning import debian

BASICS = ("bash", "flock", "mkdir", "rm", "sed", "tail", "touch", "uname")
SYSTEM_PYTHON = Path("/usr/bin/python3")


class Machine:
    def __init__(self, root):
        self.programs = root / "bin"
        self.programs.mkdir()
        self.cache = root / "cache"
        self.env = os.environ | {"PATH": str(self.programs), "MPIFORGE_CACHE": str(self.cache)}
        self.add(*BASICS)

    def add(self, *names, **paths):
        for name, path in ({name: shutil.which(name) for name in names} | paths).items():
            (self.programs / name).symlink_to(path)

    def pixiw(self):
        command = [REPOSITORY / "pixiw", "--version"]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def assert_has_pixi(self):
        done = self.pixiw()
        assert done.stdout == "pixi 0.69.0\n", done.stderr


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_machine_with_nothing_is_told_what_it_needs(machine):
    helpless = machine.pixiw()
    assert helpless.returncode == 1
    assert "micromamba, mamba, conda, or python3" in helpless.stderr


@pytest.mark.full
@pytest.mark.parametrize("installer", ["conda", "python3"])
def test_the_pinned_pixi_is_installed_once_and_again_if_it_is_cut(machine, conda, installer):
    machine.add(**{installer: conda if installer == "conda" else sys.executable})
    machine.assert_has_pixi()
    os.truncate(*machine.cache.glob("tools/*/bin/pixi"), 0)
    machine.assert_has_pixi()
    (machine.programs / installer).unlink()
    machine.assert_has_pixi()


@pytest.mark.full
@pytest.mark.parametrize("set_in", ["variable", "file"])
def test_an_index_that_is_gone_is_passed_over(machine, tmp_path, set_in):
    machine.add(python3=sys.executable)
    dead = f"http://127.0.0.1:{servers.free_port()}/simple"
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {dead}\n")
    settings = {"PIP_INDEX_URL": dead, "PIP_CONFIG_FILE": str(tmp_path / "pip.conf")}
    name = "PIP_INDEX_URL" if set_in == "variable" else "PIP_CONFIG_FILE"
    machine.env |= {name: settings[name], "no_proxy": "127.0.0.1"}
    machine.assert_has_pixi()


@pytest.mark.full
def test_a_python_without_pip_or_ensurepip_is_enough(machine, tmp_path):
    if not (debian.is_available() and SYSTEM_PYTHON.exists()):
        pytest.skip("this needs apt, and Debian's own Python")
    # Without `site` it finds no installed pip, and these files come before its library.
    for module in ("venv", "ensurepip"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('not installed')")
    python = machine.programs / "python3"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:{tmp_path} exec {SYSTEM_PYTHON} -S "$@"\n'
    )
    python.chmod(0o755)
    machine.env["PATH"] += ":/usr/bin"
    machine.assert_has_pixi()
    assert "No module named pip" in next(machine.cache.glob("tools/*.log")).read_text()
