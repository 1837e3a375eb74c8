"""Starts mpirun on rank 0's machine, and its daemon on each of the others.

mpirun believes that it starts its daemons over ssh. Its command lines are not run: a few values are
taken from them, and each leader checks those and builds a command line of its own.
"""

import os
import re
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

from pytorch_mpi import mpi_installation
from pytorch_mpi.bootstrap.adoption import own_interface
from pytorch_mpi.bootstrap.keeper import FOLDER_VARIABLE, PLACEHOLDER, REMOTE_SHELL, Keeper
from pytorch_mpi.bootstrap.meeting import Meeting, checked
from pytorch_mpi.bootstrap.planning import Plan
from pytorch_mpi.launch import mpirun as launcher
from pytorch_mpi.launch import protocol
from pytorch_mpi.launch.dialects import OPEN_MPI_4, OPEN_MPI_5, Dialect
from pytorch_mpi.launch.mpirun import Mpirun
from pytorch_mpi.launch.protocol import Message

# All others stay behind: those of Slurm or PBS would make mpirun start its daemons through them.
_PASSED_ON = re.compile(r"PATH|HOME|LD_LIBRARY_PATH|PYTHON(PATH|HOME|USERBASE)")
_COUNTS = {"ess_base_vpid": r"\d{1,6}", "ess_base_num_procs": r"\d{1,6}"}
_CONTACT = r";tcp://[\d.,]+:[\d,:]+"
# What a daemon needs from mpirun's command line, and what each value must look like.
_SETTINGS = {
    OPEN_MPI_4: {
        **_COUNTS,
        "ess_base_jobid": r"\d{1,10}",
        "orte_node_regex": r"[\w\[][\w\[\].,:@()-]*",
        "orte_hnp_uri": rf"\d{{1,10}}\.0{_CONTACT}",
    },
    OPEN_MPI_5: {
        **_COUNTS,
        "ess_base_nspace": r"\w[\w.-]*@0",
        "prte_hnp_uri": rf"\w[\w.-]*@0\.0{_CONTACT}",
    },
}


def find_mpirun() -> Mpirun:
    """Prefer that of the MPI which is loaded. With a vendor's PyTorch, that is not ours."""
    folders = (
        mpi_installation.prefix_of(file) / "bin" for file in mpi_installation.find_loaded("libmpi")
    )
    return launcher.find(shutil.which("mpirun", path=os.pathsep.join(map(str, folders))))


def start(here: Meeting, mpirun: Mpirun, plan: Plan, on_failure: ExitStack) -> Keeper:
    """Call it on each machine's leader."""
    dialect = mpirun.dialect
    interface = own_interface(plan.addresses[here.rank]).name
    if here.rank == 0:
        command = _mpirun_command(mpirun, plan, interface)
    else:
        command = daemon_command(mpirun, here.receive(0), interface)
    variables = {
        name: value
        for name, value in os.environ.items()
        if (_PASSED_ON.fullmatch(name) or mpi_installation.is_location(name))
        and name not in mpirun.conflicting_variables
    }
    variables |= {name: str(plan.folder) for name in ("TMPDIR", FOLDER_VARIABLE)}
    variables[protocol.JOB_VARIABLE] = plan.folder.name
    keeper = Keeper(command, variables, plan.folder, plan.neighbours)
    on_failure.callback(keeper.dismiss)
    here.watchers.append(keeper.require_running)
    for address in set(plan.addresses) - {plan.addresses[0]} if here.rank == 0 else ():
        line = _await_text(here, plan.folder / address)
        here.send(plan.addresses.index(address), _settings_in(line, dialect))
    return keeper


def daemon_command(mpirun: Mpirun, settings: Message, interface: str) -> list[str]:
    dialect = mpirun.dialect
    if settings.get("daemon") != dialect.daemon:
        raise RuntimeError(
            f"This host has Open MPI {mpirun.version}, and rank 0's has another series. Install "
            "the same packages on every host."
        )
    values = {name: checked(settings.get(name), form) for name, form in _SETTINGS[dialect].items()}
    folders = [Path(mpirun.path).parent, Path(mpirun.path).resolve().parent, *os.get_exec_path()]
    if not (program := shutil.which(dialect.daemon, path=os.pathsep.join(map(str, folders)))):
        raise RuntimeError(
            f"There is no {dialect.daemon} beside {mpirun.path}. Reinstall Open MPI."
        )
    options = _options(dialect, {"ess": "env", **values, dialect.interfaces: interface})
    # orted does not know that option.
    return [program, *(_as_root() if dialect is OPEN_MPI_5 else ()), *options]


def _mpirun_command(mpirun: Mpirun, plan: Plan, interface: str) -> list[str]:
    dialect = mpirun.dialect
    # mpirun would use ssh to reach itself under any other name.
    hosts = [socket.gethostname() if a == plan.addresses[0] else a for a in plan.addresses]
    words = [mpirun.path, "-n", str(len(hosts)), "--host", ",".join(hosts), "--map-by", "seq"]
    words += ["--bind-to", "none", "--wdir", "/", "--stdin", "none"]
    settings = {
        f"{dialect.remote_shell}_agent": f"/bin/sh {plan.folder / REMOTE_SHELL}",
        f"{dialect.remote_shell}_no_tree_spawn": "1",
    }
    if len(set(hosts)) > 1:
        settings[dialect.interfaces] = interface
    return [*words, *_as_root(), *_options(dialect, settings), "/bin/sh", "-c", PLACEHOLDER]


def _options(dialect: Dialect, settings: dict[str, str]) -> list[str]:
    return [word for item in settings.items() for word in (dialect.flag, *item)]


def _as_root() -> list[str]:
    return ["--allow-run-as-root"] if os.geteuid() == 0 else []


def _await_text(here: Meeting, path: Path) -> str:
    here.wait(path.exists, lambda: "mpirun to start its daemons")
    return os.fsdecode(path.read_bytes())


def _settings_in(line: str, dialect: Dialect) -> Message:
    given = dict(re.findall(r'-(?:prte)?mca (\w+) "?([^" \n]+)', line))
    return {"daemon": dialect.daemon} | {name: given.get(name) for name in _SETTINGS[dialect]}
