"""mpirun's command line, for our own ranks and for the placeholders of other launchers' workers."""

import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from pytorch_mpi import interpreter
from pytorch_mpi.agent.daemon import PLACEHOLDER, REMOTE_SHELL
from pytorch_mpi.cluster.connection import SSH_OPTIONS
from pytorch_mpi.cluster.node import Node
from pytorch_mpi.cluster.protocol import JOB_VARIABLE, LINKS_VARIABLE, PLACEMENT_VARIABLE
from pytorch_mpi.cluster.records import SHARED_MEMORY, Interface
from pytorch_mpi.errors import InputError
from pytorch_mpi.mpirun import Mpirun
from pytorch_mpi.planning import networks
from pytorch_mpi.planning.layout import Layout
from pytorch_mpi.planning.links import Ends

# Open MPI maps 16 MiB for each rank. The rest is left to the DataLoaders.
_SHARED_BYTES_PER_RANK = 32 << 20
_SPECIAL = re.compile(r"[^\w/.+@%=,-]")
_PROGRAMS = Path(__file__).parents[1] / "launch"


def for_ranks(
    mpirun: Mpirun,
    layout: Layout,
    command: Sequence[str],
    given: Collection[str],
    variables: Iterable[str] = (),
    stdin_rank: int = 0,
) -> list[str]:
    """`given` is the names of the user's variables, whose settings stay.

    Each of `variables` is a NAME or a NAME=VALUE, for a line that runs without agents.
    """
    words = _start(mpirun, sum(layout.ranks.values()), _placement_options(layout, given))
    settings = transport_settings(layout.transport) | _memory_settings(layout)
    for name, value in settings.items():
        if f"OMPI_MCA_{name}" not in given:
            words += ["--mca", name, value]
    words += _daemon_options(mpirun, layout, given)
    if stdin_rank:
        words += ["--stdin", str(stdin_rank)]

    first = next(iter(layout.ranks))
    facts = {
        "MASTER_ADDR": layout.network[first].address,
        "MASTER_PORT": first.machine.master_port,
        PLACEMENT_VARIABLE: ",".join(map(str, layout.ranks.values())),
    }
    if layout.further_links:
        facts[LINKS_VARIABLE] = ",".join(layout.further_links)
    exports = {name: f"{name}={value}" for name, value in facts.items()}
    exports |= {each.partition("=")[0]: each for each in [*sorted(variables), JOB_VARIABLE]}
    for export in exports.values():
        words += ["-x", export]
    addresses = ",".join(interface.address for interface in layout.network.values())
    wrapper = interpreter.command_for_module("pytorch_mpi.launch.rank")
    return [*words, *wrapper, addresses, *(f"+{word}" for word in command)]


def for_placeholders(
    mpirun: Mpirun, hosts: Sequence[str], own: Interface, folder: Path
) -> list[str]:
    """`hosts` has one for each rank."""
    words = _start(mpirun, len(hosts), ["--host", ",".join(hosts), "--map-by", "seq"])
    ssh = mpirun.dialect.remote_shell
    settings = {f"{ssh}_agent": f"/bin/sh {folder / REMOTE_SHELL}", f"{ssh}_no_tree_spawn": "1"}
    if len(set(hosts)) > 1:
        settings |= network_settings(mpirun, own.name, [own])
    words += ["--wdir", "/", "--stdin", "none", *mpirun.dialect.options(settings)]
    return [*words, "/bin/sh", "-c", PLACEHOLDER]


def network_settings(mpirun: Mpirun, names: str, ends: Iterable[Interface]) -> dict[str, str]:
    """For the daemons. Only our Open MPI knows the addresses, and then ignores the names."""
    addresses = {"oob_tcp_addresses": ",".join(end.address for end in ends)}
    return {mpirun.dialect.interfaces: names, **addresses} if names else addresses


def _start(mpirun: Mpirun, ranks: int, placement: Sequence[str]) -> list[str]:
    return [*mpirun.command, "-n", str(ranks), *mpirun.as_root, *placement, "--bind-to", "none"]


def _placement_options(layout: Layout, given: Collection[str]) -> list[str]:
    def host_name(node: Node) -> str:
        if "SLURM_JOB_ID" in given:
            return node.name
        # mpirun would use ssh to reach itself under any other name.
        return node.machine.hostname if node is layout.launcher else node.host.login

    # By slot, mpirun gives its own machine the first ranks, wherever that is listed.
    if layout.launcher in list(layout.ranks)[1:]:
        each_rank = map(host_name, layout.by_rank)
        return ["--host", ",".join(each_rank), "--map-by", "seq:oversubscribe"]
    counts = (f"{host_name(node)}:{count}" for node, count in layout.ranks.items())
    return ["--host", ",".join(counts), "--map-by", "slot:oversubscribe"]


def transport_settings(transport: str) -> dict[str, str]:
    if transport == "ucx":
        return {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    return {"pml": "ob1"}


def has_shared_memory(node: Node, ranks: int) -> bool:
    return node.machine.free_bytes.get(SHARED_MEMORY, 0) >= ranks * _SHARED_BYTES_PER_RANK


def _memory_settings(layout: Layout) -> dict[str, str]:
    """Work around what containers withhold."""
    settings = {}
    for node, count in layout.ranks.items():
        if not node.machine.allows_cross_memory_attach:
            settings["smsc"] = "^cma"
        if not has_shared_memory(node, count):
            settings["btl_sm_backing_directory"] = node.machine.temporary_folder
    return settings


def _daemon_options(mpirun: Mpirun, layout: Layout, given: Collection[str]) -> list[str]:
    remote = [node for node in layout.ranks if node is not layout.launcher]
    if not remote:
        return []
    if _SPECIAL.search(mpirun.path):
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
    runtime, daemon, _, prefix, include, ssh = mpirun.dialect
    # Up to Open MPI 5.0.7 a list works, and a subnet does not always.
    if re.match(r"[34]\.|5\.0\.[0-7](?!\d)", mpirun.version):
        interfaces = ",".join(dict.fromkeys(each.name for each in layout.control_network.values()))
    else:
        interfaces = name_in_one_word(layout.control_network)
    # Without a tree, only this machine needs a key for the others.
    settings = {f"{ssh}_no_tree_spawn": "1", f"{ssh}_args": ssh_options}
    if not {prefix + include, prefix + include.replace("_include", "_exclude")}.intersection(given):
        settings |= network_settings(mpirun, interfaces, layout.control_network.values())
    has_own_ssh = f"{prefix}{ssh}_agent" in given or f"{prefix}{ssh}_args" in given
    if not (has_own_ssh or _SPECIAL.search(str(_PROGRAMS))):
        settings[f"{ssh}_agent"] = f"/bin/sh {_PROGRAMS / 'remote_shell.sh'}"
        settings |= {f"{ssh}_args": f"{ssh_options} --", f"{ssh}_assume_same_shell": "0"}
    if _share_a_short_name(layout.nodes):
        settings[f"{runtime}_keep_fqdn_hostnames"] = "1"
    if "SLURM_JOB_ID" in given:
        shield = f"{sys.executable} -I {_PROGRAMS / 'daemon_shield.py'}"
        settings[f"{runtime}_launch_agent"] = f"{shield} {mpirun.find_daemon() or daemon}"
    return mpirun.dialect.options({n: v for n, v in settings.items() if prefix + n not in given})


def name_in_one_word(network: Ends) -> str:
    """Return a name or subnet that means one interface on each machine, if there is such a word.

    From 3.0.10 on, PRRTE crashes when its prte_if_include comes to more than one interface, even if
    those do not exist. Without the setting, its daemons try all addresses.
    """
    first, *others = network.values()
    if all(end.name == first.name for end in others):
        return first.name
    inside = {node: node.machine.interfaces for node in network}
    is_exact = networks.usable(inside, first.subnet) == {n: [end] for n, end in network.items()}
    return first.subnet if is_exact else ""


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
