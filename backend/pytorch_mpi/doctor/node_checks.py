"""Judges what the nodes say of themselves."""

import platform
import shutil
from importlib.util import find_spec
from pathlib import Path

from pytorch_mpi import mpi_installation, mpirun
from pytorch_mpi.agent import features
from pytorch_mpi.cluster.node import Node
from pytorch_mpi.cluster.records import LOOPBACK, SHARED_MEMORY
from pytorch_mpi.doctor import mpi_libraries
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import Report, sanitize
from pytorch_mpi.jobs import survey, trials
from pytorch_mpi.mpirun import Mpirun
from pytorch_mpi.planning.layout import Layout

_MIN_FREE_BYTES = 256 << 20


def check_mpirun(report: Report, launcher: Node, ours: Mpirun) -> None:
    report.observe(launcher.name, "mpirun", f"Open MPI {ours.version}, {ours.path}")
    # An exported wheel's libraries set these anew, and the image's own MPI still needs them.
    for name in () if find_spec("pytorch_mpi_runtime") else ours.conflicting_variables:
        report.warn(launcher.name, name, *mpi_installation.explain(name))
    found = shutil.which("mpirun")
    if found is None or Path(found).samefile(ours.path):
        return
    # This is to be expected in a vendor's image, and in an environment that is not activated.
    report.warn(
        launcher.name,
        "mpirun",
        f"another MPI shadows ours: `mpirun` is {found}{_hazard_of(found)}",
        f"Start jobs with `pytorch-mpi run`, or with {ours.path} by its full path.",
    )


def _hazard_of(program: str) -> str:
    """Under torchrun, a PyTorch that links that MPI runs on it, which no trial job shows."""
    try:
        version = f"Open MPI v{mpirun.find(program).version}"
    except CommandError:
        return ""
    is_unsafe = mpi_libraries.is_unsafe_with_threads(version, platform.machine())
    return f", and its {version} can hang or crash on Arm" * is_unsafe


def check_all(report: Report, layout: Layout) -> None:
    for node, interface in layout.network.items():
        if interface != LOOPBACK:
            speed = f"{interface.speed} Mb/s" if interface.speed else ""
            roce = f"RoCE port {interface.roce_port}" if interface.roce_port else ""
            facts = (f"{interface.name} {interface.address}", speed, roce, "ports reachable")
            report.observe(node.name, "network", ", ".join(filter(None, facts)))
    for node in layout.nodes:
        _check_space(report, node)
        if not node.machine.allows_cross_memory_attach:
            report.warn(
                node.name,
                "shared memory",
                "cross-memory attach is denied, so large messages are copied twice",
                "Start the container with --cap-add=SYS_PTRACE. `pytorch-mpi run` works "
                "without; plain mpirun needs `--mca smsc ^cma`.",
            )
    if len(layout.ranks) > 1:
        _check_master_addr(report, layout)
    stock = trials.find_lacking(layout.nodes, features.OUR_BUILD)
    for node in layout.nodes:
        theirs = "this Open MPI, which is not mpiforge's, and " * (node in stock)
        stores = "the store of torchrun, or of a script on Gloo or NCCL"
        report.observe(node.name, "open ports", f"on all addresses: {theirs}{stores}")


def _check_space(report: Report, node: Node) -> None:
    free = {folder: f"{size >> 20:,} MiB" for folder, size in node.machine.free_bytes.items()}
    report.observe(node.name, "free space", ", ".join(f"{free[each]} in {each}" for each in free))
    for folder, size in node.machine.free_bytes.items():
        if size >= _MIN_FREE_BYTES:
            continue
        if folder == SHARED_MEMORY:
            cause = f"{folder} has only {free[folder]} free, and DataLoader workers may need more"
            remedy = "Start the container with --shm-size=1g or --ipc=host, or empty the folder."
            report.warn(node.name, "shared memory", cause, remedy)
        else:
            cause = f"the disk of {folder} is full: it has room for {free[folder]}"
            remedy = "Delete files there. `conda clean --all` often frees gigabytes."
            report.fault(node.name, "disk", cause, remedy)


def _check_master_addr(report: Report, layout: Layout) -> None:
    first, *others = layout.ranks
    not_unique = {each.address for node in others for each in node.machine.interfaces}
    right = {each.address for each in first.machine.interfaces} - not_unique
    names = {first.name, first.machine.hostname} - {"localhost", LOOPBACK.address}
    values = {node: node.machine.master_addr for node in layout.nodes if node.machine.master_addr}
    addresses = survey.resolve(list(set(values.values())))
    for node, value in values.items():
        if value not in names and addresses.get(value) not in right:
            report.fault(
                node.name,
                "MASTER_ADDR",
                f"MASTER_ADDR is {sanitize(value)}, by which the others cannot reach "
                f"{first.name}, the first host",
                "Unset it, also in the shell's start-up files. `pytorch-mpi run` sets it.",
            )
