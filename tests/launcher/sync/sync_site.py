"""A launcher and hosts for `sync`, which need neither root nor a network.

A stand-in for ssh runs each command in a mount namespace, where the host's own disk lies at the
launcher's paths. The shell, coreutils, git and rsync are the real ones.
"""

import os
import shutil
import sys
from pathlib import Path

from file_trees import write

from pytorch_mpi import cli
from pytorch_mpi.jobs import survey

_SSH = """#!/bin/sh
shift $(($# - 2))
echo 'Many shells greet their users.'
enter='hostname "$1"; mount --bind "$2" "$3"; cd; eval "$ON_LOGIN"; exec sh -c "$4"'
set -- unshare --map-root-user --mount --uts sh -ec "$enter" sh "$1" "{top}/$1" "{top}/here" "$2"
case $* in *--server*) exec "$@" ;; esac
[ -z "$CUT_AFTER" ] && exec "$@"
# As if the launcher were killed after it has sent this many bytes.
exec bash -c 'exec "$@" < <(exec stdbuf -o0 head -c "$CUT_AFTER" 2>&- )' bash "$@"
"""
# As if the host lost power before the step that STEPS counts down to.
_STEP = """#!/bin/sh
read left <"$STEPS"
echo $((left - 1)) >"$STEPS"
[ "$left" = 0 ] && kill -KILL 0
exec {program} "$@"
"""


def contents(root):
    """Files with their text, and links with their targets."""
    paths = (Path(top, name) for top, folders, files in os.walk(root) for name in folders + files)
    return {
        str(path.relative_to(root)): f"-> {path.readlink()}"
        if path.is_symlink()
        else path.read_text(errors="replace")
        for path in paths
        if (path.is_symlink() or path.is_file()) and "__pycache__" not in path.parts
    }


class Site:
    def __init__(self, top, monkeypatch, capfd):
        self.top, self._patch, self._capfd = top, monkeypatch, capfd
        self.work, self.there = top / "here/work", top / "node2/work"
        for name in ("here/work", "here/home", "node2/home", "node3/home"):
            (top / name).mkdir(parents=True)
        self.stand_in("bin/ssh", _SSH.format(top=top))
        for name in ("b2sum", "chmod", "mkdir", "mv", "rm", "rmdir", "sed", "sort", "sync"):
            self.stand_in(f"steps/{name}", _STEP.format(program=shutil.which(name)))
        monkeypatch.setenv("PATH", f"{top}/bin:{os.environ['PATH']}")
        monkeypatch.setenv("HOME", str(top / "here/home"))
        for name in ("SLURM_JOB_ID", "XDG_CONFIG_HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(survey, "without_this_machine", list)
        monkeypatch.chdir(self.work)
        self.use_hosts("node2")

    def stand_in(self, name, script):
        write(self.top, {name: script})
        (self.top / name).chmod(0o755)

    def use_hosts(self, *names):
        (self.top / "hosts").write_text("\n".join(names))

    def use_environment(self):
        prefix = self.top / "here/env"
        (prefix / "conda-meta").mkdir(parents=True)
        self._patch.setattr(sys, "prefix", str(prefix))
        return prefix

    def attempt(self, *options, command="sync", **variables):
        """Return the exit status, and what was said."""
        with self._patch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            status = cli.main([command, f"--hostfile={self.top}/hosts", *options])
        return status, self._capfd.readouterr().err

    def sync(self, *options, **variables):
        status, said = self.attempt(*options, **variables)
        assert status == 0, said
        return said

    def lose_power(self, step, *options):
        """Return the exit status, which is 0 if the sync took fewer steps."""
        (self.top / "left").write_text(f"{step}\n")
        login = f"PATH={self.top}/steps:$PATH"
        return self.attempt(*options, ON_LOGIN=login, STEPS=self.top / "left")[0]

    def set_aside(self, kind="set-aside"):
        """Return pairs of a name within the synced folder, and its text."""
        found = contents(self.top / "node2/home/.local/state/pytorch-mpi" / kind)
        return {
            (name.partition("/here/")[2].partition("/")[2], text) for name, text in found.items()
        }
