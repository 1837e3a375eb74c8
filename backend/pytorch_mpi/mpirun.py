"""Finds this host's mpirun, and knows what Open MPI 4 and 5 call the same things."""

import os
import re
import shutil
import site
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi import interpreter, mpi_installation
from pytorch_mpi.errors import CommandError

_INSTALL = "Install pytorch-mpi with conda, which brings Open MPI, or put Open MPI first on PATH."


class Dialect(NamedTuple):
    runtime: str
    daemon: str
    # A setting is given after this flag, or in a variable with this prefix.
    flag: str
    variable_prefix: str
    # The setting that lists the daemons' interfaces, and the component that starts daemons.
    interfaces: str
    remote_shell: str

    def options(self, settings: Mapping[str, str]) -> list[str]:
        return [word for item in settings.items() for word in (self.flag, *item)]


OPEN_MPI_4 = Dialect("orte", "orted", "--mca", "OMPI_MCA_", "oob_tcp_if_include", "plm_rsh")
OPEN_MPI_5 = Dialect("prte", "prted", "--prtemca", "PRTE_MCA_", "prte_if_include", "plm_ssh")


class Mpirun(NamedTuple):
    path: str
    version: str
    # The user's variables that it must not see.
    conflicting_variables: Sequence[str] = ()

    @property
    def dialect(self) -> Dialect:
        return OPEN_MPI_4 if self.version.startswith(("3.", "4.")) else OPEN_MPI_5

    @property
    def command(self) -> list[str]:
        """It unsets those variables itself, so that the line which --dry-run prints works too."""
        unset = [f"--unset={name}" for name in self.conflicting_variables]
        return [*(["/usr/bin/env", *unset] if unset else ()), self.path]

    @property
    def as_root(self) -> list[str]:
        return ["--allow-run-as-root"] if os.geteuid() == 0 else []

    def find_daemon(self) -> str | None:
        folders = [Path(self.path).parent, Path(self.path).resolve().parent, *os.get_exec_path()]
        return shutil.which(self.dialect.daemon, path=os.pathsep.join(map(str, folders)))


def find(given: str | None = None) -> Mpirun:
    if not (path := given or find_path()):
        raise CommandError("there is no mpirun in this environment or on PATH", _INSTALL)
    found = Mpirun(path, "", find_conflicting_variables(given))
    try:
        answer = subprocess.run([*found.command, "--version"], capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CommandError(f"{path} does not run: {error}", _INSTALL) from None
    if not (version := re.search(rb"\((?:Open MPI|OpenRTE)\) (\d\S*)", answer.stdout)):
        raise CommandError(f"{path} is not a working mpirun of Open MPI", _INSTALL)
    return found._replace(version=version[1].decode())


def find_path() -> str | None:
    """Prefer the one installed with this package, whether or not that folder is on PATH."""
    return _find_own() or shutil.which("mpirun")


def find_conflicting_variables(given: str | None = None) -> list[str]:
    """An Open MPI that did not come with this package may well need such variables."""
    path = given or _find_own()
    return mpi_installation.find_conflicting_variables(path) if path else []


def _find_own() -> str | None:
    is_users = Path(__file__).is_relative_to(site.getusersitepackages())
    scheme = "posix_user" if is_users else sysconfig.get_default_scheme()
    # The system's Python lies beside the system's MPI, and pip's scripts go elsewhere.
    own = f"{sysconfig.get_path('scripts', scheme)}{os.pathsep}{interpreter.programs_folder()}"
    return shutil.which("mpirun", path=own)
