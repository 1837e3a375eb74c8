"""Starts mpirun on rank 0's machine, and its daemon on each of the others.

mpirun believes that it starts its daemons over ssh. Its command lines are not run: a few values are
taken from them, and each leader checks those and builds a command line of its own.
"""

import os
import re
import secrets
import shutil
import socket
from pathlib import Path

from pytorch_mpi import mpi_installation
from pytorch_mpi.agent import daemon, monitor
from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.node import Node, ask
from pytorch_mpi.cluster.records import Event, Interface, Plan
from pytorch_mpi.mpirun import OPEN_MPI_4, OPEN_MPI_5, Dialect, Mpirun
from pytorch_mpi.mpirun import find as find_mpirun
from pytorch_mpi.planning import command_line
from pytorch_mpi.workers.rendezvous import MalformedError, Rendezvous, checked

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


def start(here: Rendezvous, plan: Plan, agent: Node, own: Interface, folder: Path) -> None:
    """Call it on each machine's leader."""
    # That of the MPI which is loaded comes first. With a vendor's PyTorch, it is not ours.
    loaded = map(mpi_installation.prefix_of, mpi_installation.find_loaded("libmpi"))
    mpirun = find_mpirun(shutil.which("mpirun", path=":".join(f"{each}/bin" for each in loaded)))
    if here.rank == 0:
        # mpirun would use ssh to reach itself under any other name.
        hosts = [socket.gethostname() if each == own.address else each for each in plan.addresses]
        command = command_line.for_placeholders(mpirun, hosts, own, folder)
    else:
        command = daemon_command(mpirun, here.receive(0), own)
    job = secrets.token_hex(8)
    variables = {
        name: value
        for name, value in os.environ.items()
        if (_PASSED_ON.fullmatch(name) or mpi_installation.is_location(name))
        and name not in mpirun.conflicting_variables
    }
    variables |= dict.fromkeys(("TMPDIR", daemon.FOLDER_VARIABLE), str(folder))
    ranks = [rank for rank, address in enumerate(plan.addresses) if address == own.address]
    ask({agent: monitor.watch(job, [], [])})
    ask({agent: daemon.run_daemon(command, variables | {protocol.JOB_VARIABLE: job}, ranks)})

    def require_running() -> None:
        if isinstance(agent.connection.receive(0), Event):
            raise RuntimeError("Open MPI's daemon has ended. The cause is printed above.")

    here.watchers.append(require_running)
    for address in set(plan.addresses) - {own.address} if here.rank == 0 else ():
        here.wait((folder / address).exists, lambda: "mpirun to start its daemons")
        line = os.fsdecode((folder / address).read_bytes())
        here.send(plan.addresses.index(address), _settings_in(line, mpirun.dialect))


def daemon_command(mpirun: Mpirun, settings: object, own: Interface) -> list[str]:
    dialect = mpirun.dialect
    if not isinstance(settings, dict):
        raise MalformedError
    if settings.get("daemon") != dialect.daemon:
        raise RuntimeError(
            f"This host has Open MPI {mpirun.version}, and rank 0's has another series. Install "
            "the same packages on every host."
        )
    values = {name: checked(settings.get(name), form) for name, form in _SETTINGS[dialect].items()}
    if not (program := mpirun.find_daemon()):
        raise RuntimeError(
            f"There is no {dialect.daemon} beside {mpirun.path}. Reinstall Open MPI."
        )
    values |= {"ess": "env", **command_line.network_settings(mpirun, own.name, [own])}
    # orted does not know that option.
    return [program, *(mpirun.as_root if dialect is OPEN_MPI_5 else ()), *dialect.options(values)]


def _settings_in(line: str, dialect: Dialect) -> dict[str, str | None]:
    given = dict(re.findall(r'-(?:prte)?mca (\w+) "?([^" \n]+)', line))
    return {"daemon": dialect.daemon} | {name: given.get(name) for name in _SETTINGS[dialect]}
