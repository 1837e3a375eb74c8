"""Turns a layout into mpirun's command line."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi import mpi_installation
from pytorch_mpi.errors import CommandError, InputError
from pytorch_mpi.launch import daemon_shield, machine, rank
from pytorch_mpi.launch.connection import SSH_OPTIONS, is_in_slurm_job
from pytorch_mpi.launch.dialects import OPEN_MPI_4, OPEN_MPI_5, Dialect
from pytorch_mpi.launch.layout import Layout
from pytorch_mpi.launch.network import Network
from pytorch_mpi.launch.protocol import JOB_VARIABLE, LINKS_VARIABLE, PLACEMENT_VARIABLE
from pytorch_mpi.launch.survey import Node

# Open MPI maps 16 MiB for each rank. The rest is left to the DataLoaders.
_SHARED_BYTES_PER_RANK = 32 << 20
_INSTALL = "Install pytorch-mpi with conda, which brings Open MPI, or put Open MPI first on PATH."


class Mpirun(NamedTuple):
    path: str
    version: str
    # The user's variables that it must not see.
    conflicting_variables: Sequence[str] = ()

    @property
    def dialect(self) -> Dialect:
        return OPEN_MPI_4 if self.version.startswith(("3.", "4.")) else OPEN_MPI_5


def find(given: str | None = None) -> Mpirun:
    path = given or machine.find_mpirun()
    if path is None:
        raise CommandError("there is no mpirun in this environment or on PATH", _INSTALL)
    conflicting = machine.find_conflicting_variables()
    if given:
        conflicting = mpi_installation.find_conflicting_variables(given)
    try:
        command = [*_unset_prefix(conflicting), path, "--version"]
        answer = subprocess.run(command, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CommandError(f"{path} does not run: {error}", _INSTALL) from None
    version = re.search(rb"\((?:Open MPI|OpenRTE)\) (\d\S*)", answer.stdout)
    if not version:
        raise CommandError(f"{path} is not a working mpirun of Open MPI", _INSTALL)
    return Mpirun(path, version[1].decode(), conflicting)


def _unset_prefix(variables: Sequence[str]) -> list[str]:
    """Part of the command, so that the line which --dry-run prints works too."""
    return ["/usr/bin/env", *(f"--unset={name}" for name in variables)] if variables else []


def command_line(
    mpirun: Mpirun, layout: Layout, command: Sequence[str], variables: Iterable[str] = ()
) -> list[str]:
    """Each of `variables` is a NAME or a NAME=VALUE, for a line that runs without agents."""
    words = [
        *_unset_prefix(mpirun.conflicting_variables),
        mpirun.path,
        "-n",
        str(sum(layout.ranks.values())),
    ]
    if os.geteuid() == 0:
        words.append("--allow-run-as-root")
    words += [*_placement_options(layout), "--bind-to", "none"]
    settings = transport_settings(layout.transport) | _memory_settings(layout)
    for name, value in settings.items():
        if f"OMPI_MCA_{name}" not in os.environ:
            words += ["--mca", name, value]
    words += _daemon_options(mpirun, layout)

    first = next(iter(layout.ranks))
    facts = {
        "MASTER_ADDR": layout.network[0].address,
        "MASTER_PORT": first.ports[0],
        PLACEMENT_VARIABLE: ",".join(map(str, layout.ranks.values())),
    }
    if layout.further_links:
        facts[LINKS_VARIABLE] = ",".join(layout.further_links)
    exports = {name: f"{name}={value}" for name, value in facts.items()}
    exports |= {each.partition("=")[0]: each for each in [*sorted(variables), JOB_VARIABLE]}
    for export in exports.values():
        words += ["-x", export]
    return words + rank.command_for([interface.address for interface in layout.network], command)


def _placement_options(layout: Layout) -> list[str]:
    def host_name(node: Node) -> str:
        if is_in_slurm_job():
            return node.name
        # mpirun would use ssh to reach itself under any other name.
        return node.machine.hostname if node is layout.launcher else node.host.login

    # By slot, mpirun gives its own machine the first ranks, wherever that is listed.
    if layout.launcher in list(layout.ranks)[1:]:
        each_rank = (host_name(node) for node, count in layout.ranks.items() for _ in range(count))
        return ["--host", ",".join(each_rank), "--map-by", "seq:oversubscribe"]
    counts = (f"{host_name(node)}:{count}" for node, count in layout.ranks.items())
    return ["--host", ",".join(counts), "--map-by", "slot:oversubscribe"]


def transport_settings(transport: str) -> dict[str, str]:
    if transport == "ucx":
        return {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    return {"pml": "ob1"}


def has_shared_memory(node: Node, ranks: int) -> bool:
    return node.machine.free_bytes.get(machine.SHARED_MEMORY, 0) >= ranks * _SHARED_BYTES_PER_RANK


def _memory_settings(layout: Layout) -> dict[str, str]:
    """Work around what containers withhold."""
    settings = {}
    for node, count in layout.ranks.items():
        if not node.machine.allows_cross_memory_attach:
            settings["smsc"] = "^cma"
        if not has_shared_memory(node, count):
            settings["btl_sm_backing_directory"] = node.machine.temporary_folder
    return settings


def _daemon_options(mpirun: Mpirun, layout: Layout) -> list[str]:
    remote = [node for node in layout.ranks if node is not layout.launcher]
    if not remote:
        return []
    if re.search(r"[^\w/.+@%=,-]", mpirun.path):
        raise InputError(
            f"Open MPI cannot start on other hosts from the path {mpirun.path!r}",
            "Install the environment at a path without spaces or special characters.",
        )
    ports = {node.host.port for node in remote}
    if len(ports) > 1:
        raise InputError(
            "the hosts have different ssh ports",
            "Set each one's Port in ~/.ssh/config, and leave port= out of the host file.",
        )
    ssh_options = " ".join([*SSH_OPTIONS, *(f"-p{port}" for port in ports if port)])
    runtime, daemon, flag, prefix, include, ssh = mpirun.dialect
    # Up to Open MPI 5.0.7 a list works, and a subnet does not always.
    if re.match(r"[34]\.|5\.0\.[0-7](?!\d)", mpirun.version):
        interfaces = ",".join(dict.fromkeys(each.name for each in layout.control_network))
    else:
        interfaces = name_in_one_word(layout.control_network, [n.machine for n in layout.nodes])
    # Without a tree, only this machine needs a key for the others.
    settings = {include: interfaces} if interfaces else {}
    settings |= {f"{ssh}_no_tree_spawn": "1", f"{ssh}_args": ssh_options}
    if _share_a_short_name(layout.nodes):
        settings[f"{runtime}_keep_fqdn_hostnames"] = "1"
    if is_in_slurm_job():
        beside_mpirun = shutil.which(daemon, path=Path(mpirun.path).parent) or daemon
        shield = f"{sys.executable} -I {daemon_shield.__file__} {beside_mpirun}"
        settings[f"{runtime}_launch_agent"] = shield
    chosen = (item for item in settings.items() if prefix + item[0] not in os.environ)
    return [word for name, value in chosen for word in (flag, name, value)]


def name_in_one_word(network: Network, machines: Sequence[machine.Machine]) -> str:
    """Return a name or subnet that means one interface on each machine, if there is such a word.

    From 3.0.10 on, PRRTE crashes when its prte_if_include comes to more than one interface, even if
    those do not exist. Without the setting, its daemons try all addresses.
    """
    if len({end.name for end in network}) == 1:
        return network[0].name
    subnet = ipaddress.IPv4Network(network[0].subnet)
    ends = (
        [each for each in own.interfaces if ipaddress.IPv4Address(each.address) in subnet]
        for own in machines
    )
    is_exact = all(found == [end] for found, end in zip(ends, network, strict=True))
    return str(subnet) if is_exact else ""


def _share_a_short_name(nodes: Sequence[Node]) -> bool:
    """mpirun cuts names at their first dot, and takes equal results for one host.

    It is told not to only then, since whole names need not match those that Slurm lists.
    See https://github.com/open-mpi/ompi/issues/4732.
    """
    owners: dict[str, Node] = {}
    names = ((name, node) for node in nodes for name in (node.name, node.machine.hostname))
    return any(
        owners.setdefault(name.partition(".")[0].lower(), node) is not node
        for name, node in names
        if not re.fullmatch(r"[\d.]+", name)
    )
