"""mpirun starts this for each rank. It sets the rank up, and runs the user's command.

Usage: ADDRESS,... +WORD...  There is one address for each node, in the order of the ranks. Each
word of the command follows a plus sign, since mpirun takes ":" and "--mca" for its own anywhere.
"""

import os
import resource
import signal
import socket
import subprocess
import sys
import tty
from contextlib import suppress
from pathlib import Path

from pytorch_mpi import interpreter, mpirun
from pytorch_mpi.agent import interfaces, processes
from pytorch_mpi.cluster import protocol, variables
from pytorch_mpi.cluster.records import Event, Exit
from pytorch_mpi.errors import CommandError
from pytorch_mpi.launch import cores
from pytorch_mpi.planning import routes

_CANNOT_RUN = 127


def _join(agent: socket.socket, job: str) -> None:
    """Tell the agent of this rank, and take the launcher's variables from it."""
    answer = None
    with suppress(OSError):
        agent.connect(protocol.agent_socket(job))
        if protocol.find_own_peer(agent) is not None:
            joined = Event("joined", int(os.environ["OMPI_COMM_WORLD_RANK"]))
            agent.sendall(protocol.encode(job) + protocol.encode(joined))
            with agent.makefile("rb") as lines:
                answer = protocol.decode(lines.readline())
    if answer is None:
        sys.exit(
            f"pytorch-mpi: the job has no agent on {socket.gethostname()}, so its variables are "
            f"missing\n  Start it again. Under plain mpirun, unset {protocol.JOB_VARIABLE}."
        )
    os.environb.update(variables.unpack(answer))


def _print_to_agent(agent: socket.socket) -> None:
    """stdout is a terminal, as under mpirun, so that programs print each line at once."""
    try:
        stdout = os.openpty()
        tty.setraw(stdout[1])
    except OSError:  # A chroot may have none.
        stdout = os.pipe()
    stderr = os.pipe()
    socket.send_fds(agent, [b"\0"], [stdout[0], stderr[0], 1, 2])
    os.dup2(stdout[1], 1)
    os.dup2(stderr[1], 2)
    for descriptor in (*stdout, *stderr):
        os.close(descriptor)


def _tell_of_exit(agent: socket.socket, status: int) -> None:
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    message = Exit(int(os.environ["RANK"]), processes.as_shell_reports(status), peak)
    with suppress(OSError):
        agent.sendall(protocol.encode(message))


def _activate_environment() -> None:
    folder = str(interpreter.programs_folder())
    others = [each for each in os.get_exec_path() if each != folder]
    os.environ["PATH"] = os.pathsep.join([folder, *others])
    if Path(sys.prefix, "conda-meta").is_dir():
        os.environ["CONDA_PREFIX"] = sys.prefix
    # Each host's shell or image may set these anew.
    for name in mpirun.find_conflicting_variables():
        del os.environ[name]


def _choose_interface(addresses: list[str]) -> None:
    try:
        own = interfaces.find_one(*addresses)
    except CommandError as error:
        sys.exit(f"pytorch-mpi: {error}")
    os.environ["GROUP_RANK"] = str(addresses.index(own.address))
    os.environ[protocol.ADDRESS_VARIABLE] = own.address
    links = os.environ.get(protocol.LINKS_VARIABLE, "").split(",")
    ports = interfaces.find_infiniband()
    os.environ.update(routes.for_mpi(own, interfaces.find(), ports, links, os.environ))
    os.environ.update(routes.for_other_backends(own, os.environ))


def _check_placement(addresses: list[str]) -> None:
    """mpirun says nothing when it takes two hosts for one."""
    counts = os.environ.get(protocol.PLACEMENT_VARIABLE, "").split(",")
    nodes = [node for node, count in enumerate(counts) for _ in range(int(count or 0))]
    rank = int(os.environ["RANK"])
    if nodes and nodes[rank] != int(os.environ["GROUP_RANK"]):
        sys.exit(
            f"pytorch-mpi: mpirun started rank {rank} on {socket.gethostname()}, and not on "
            f"{addresses[nodes[rank]]}\n  Unset any PRTE_MCA_* or OMPI_MCA_* variable about host "
            "names or mapping, and give each host a name of its own."
        )


def _take_share_of_cores() -> None:
    if "OMP_NUM_THREADS" in os.environ:
        return
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    share = cores.share(cores.find(), rank, ranks, cores.find_quota())
    os.sched_setaffinity(0, share.cpus)
    os.environ["OMP_NUM_THREADS"] = str(share.threads)


def _run(command: list[str]) -> int:
    # mpirun signals the whole process group, so the command gets its own copy of each.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    try:
        return subprocess.call(command, close_fds=False)
    except OSError as error:
        print(
            f"pytorch-mpi: cannot run {command[0]} on {socket.gethostname()}: {error.strerror}\n"
            "  Install it at the same path on every host.",
            file=sys.stderr,
        )
        return _CANNOT_RUN


def _stay_while_others_save(agent: socket.socket, job: str) -> None:
    """mpirun would take this rank's end for a failure, and kill them."""
    with suppress(OSError):
        if protocol.is_stopping(job):
            agent.recv(1)


def _exit_as(status: int) -> None:
    """Die of the command's signal, so that mpirun names it."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def main() -> None:
    addresses, *words = sys.argv[1:]
    job = os.environ.get(protocol.JOB_VARIABLE, "")
    with socket.socket(socket.AF_UNIX) as agent:
        # There is none when a user runs the line that --dry-run printed.
        if job:
            _join(agent, job)
            _print_to_agent(agent)
        for torchruns, mpiruns, _ in protocol.RANK_VARIABLES:
            os.environ[torchruns] = os.environ[mpiruns]
        # setproctitle would overwrite the variable by which the agent finds the job's processes.
        os.environ.setdefault("SPT_NOENV", "1")
        _activate_environment()
        _choose_interface(addresses.split(","))
        _check_placement(addresses.split(","))
        _take_share_of_cores()
        status = _run([word[1:] for word in words])
        _tell_of_exit(agent, status)
        _stay_while_others_save(agent, job)
        with suppress(OSError):
            agent.sendall(protocol.encode(Event("ended", status)))
    _exit_as(status)
