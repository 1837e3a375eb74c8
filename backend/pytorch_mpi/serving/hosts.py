"""Asks the hosts what they can give to a model: their vLLM, their memory and their links."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytorch_mpi.agent import packages
from pytorch_mpi.agent.ranks import capacity, server_address
from pytorch_mpi.cluster.node import Node, ask
from pytorch_mpi.cluster.records import Pool
from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import sanitize
from pytorch_mpi.jobs import trials
from pytorch_mpi.planning.layout import Layout
from pytorch_mpi.serving.split import Links

_SECONDS_TO_MEASURE = 0.2
_WITHIN_A_HOST = Links(5e9, 20e-6)
_THEN_BUILD = "Then build pytorch-mpi for the PyTorch in it, as docs/guides/vendor-image.md shows."


class Share(NamedTuple):
    """One rank's share of the memory that will hold its weights, in bytes."""

    node: Node
    free: float
    total: int
    is_on_gpu: bool
    # Whether vLLM's own processes take from it too, as on a Jetson or a DGX Spark.
    is_main_memory: bool


def find_shares(layout: Layout, python_path: Sequence[str]) -> list[Share]:
    """Return them in rank order."""
    installed = ask(dict.fromkeys(layout.ranks, packages.list_packages(python_path)))
    pools = ask(dict.fromkeys(layout.ranks, capacity.find_pools()))
    versions = {node: _find_vllm(node, own[0], pools[node]) for node, own in installed.items()}
    on_gpu = {node: bool(node.machine.gpus) and "cpu" not in v for node, v in versions.items()}
    # Each kind of board has its own build, which the part after the plus sign names.
    if len({(each.partition("+")[0], on_gpu[node]) for node, each in versions.items()}) > 1:
        each_host = (
            f"{node.name} {sanitize(version)} on the {'GPU' if on_gpu[node] else 'CPU'}"
            for node, version in versions.items()
        )
        raise CommandError(
            f"the hosts would run different kinds of vLLM: {', '.join(each_host)}",
            "Install one version on all, as with `pytorch-mpi sync --environment`.",
        )
    shares = []
    for node, count in layout.ranks.items():
        main, *of_gpus = pools[node]
        usable = (of_gpus if on_gpu[node] else []) or [main]
        taken = [index % len(usable) for index in range(count)]
        for index in taken:
            pool = usable[index]
            free = pool.free / taken.count(index)
            shares.append(Share(node, free, pool.total, on_gpu[node], pool is main))
    return shares


def require_address(node: Node, address: server_address.Address) -> None:
    if obstacle := ask({node: server_address.try_address(*address)})[node]:
        place = address.path or f"port {address.port} of {address.host}"
        raise CommandError(
            f"{node.name} cannot listen on {sanitize(place)}: {obstacle}",
            "Stop the server that is there, or give another --port, --host or --uds.",
        )


def measure_links(layout: Layout) -> Links:
    """A pipeline and a collective both wait for the worst."""
    if not layout.links:
        return _WITHIN_A_HOST
    link = layout.links[0]
    # The better of two, in case a busy host has spoilt one.
    tries = [trials.measure(link, list(link.ends), _SECONDS_TO_MEASURE) for _ in range(2)]
    mbit = min(max(each[node] for each in tries) for node in link.ends)
    return Links(max(mbit, 1) * 1e6 / 8, max(trials.time_round_trips(link).values()) / 2)


def _find_vllm(node: Node, versions: Mapping[str, str], pools: Sequence[Pool]) -> str:
    if "vllm" in versions:
        return versions["vllm"]
    if node.machine.is_jetson:
        remedy = (
            "On JetPack 6, take NVIDIA's container ghcr.io/nvidia-ai-iot/vllm:latest-jetson-orin. "
            f"On JetPack 7, take vllm/vllm-openai. {_THEN_BUILD}"
        )
    elif node.machine.gpus and len(pools) == 1:
        remedy = f"On a DGX Spark, take NVIDIA's container nvcr.io/nvidia/vllm. {_THEN_BUILD}"
    elif node.machine.gpus:
        remedy = f"Run `python -m pip install vllm` in a new environment. {_THEN_BUILD}"
    else:
        remedy = (
            "It has no GPU, so install vLLM's build for the CPU in a new environment, as "
            f"https://docs.vllm.ai/en/latest/getting_started/installation/cpu/ says. {_THEN_BUILD}"
        )
    raise CommandError(f"{node.name} has no vLLM in this environment", remedy)
