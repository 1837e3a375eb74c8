"""Works out each rank's arguments for vLLM, on the hosts that an attempt has."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytorch_mpi.agent.ranks.server_address import Address
from pytorch_mpi.cluster import protocol, variables
from pytorch_mpi.errors import InputError, excerpt
from pytorch_mpi.planning.layout import Layout
from pytorch_mpi.serving import hosts, split
from pytorch_mpi.serving.hosts import Share
from pytorch_mpi.serving.model import Model
from pytorch_mpi.serving.options import Options
from pytorch_mpi.serving.server import ARGUMENTS_VARIABLE
from pytorch_mpi.serving.split import Links, Rank, Split, Wishes

PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"
KEY_VARIABLE = "VLLM_API_KEY"

# The main memory of vLLM's own processes. Rank 0 also has the API server and the scheduler.
_PROCESS_BYTES, _HEAD_PROCESS_BYTES = 1.2e9, 1.8e9
# For CUDA's context and libraries, in whichever memory the GPU has.
_CONTEXT_BYTES = 1e9
# Of all memory, which is about what vLLM takes by default.
_MOST_SHARE = 0.9
# For activations, and for the keys and values of a short request.
_WORKING_BYTES = 0.3e9
# A GPU also holds graphs, and several copies of the logits of all requests that may run at once.
_GPU_WORKING_BYTES, _GPU_WORKING_SHARE = 0.7e9, 0.04
# vLLM's own number of those, from 256 up, would take gigabytes that a small board lacks.
_SMALL_BOARD_BYTES, _REQUESTS_AT_ONCE = 24e9, 16
# In bytes a second, by the data sheets of an Orin NX, of a Thor or a DGX Spark, and by a guess.
_JETSON_BANDWIDTH, _GPU_BANDWIDTH, _CPU_BANDWIDTH = 100e9, 270e9, 15e9
# A guess at what a Jetson's cores take to launch a layer's kernels one by one, in seconds.
_JETSON_LAUNCHING = 1e-3


class Planner:
    def __init__(
        self, folder: Path, model: Model, options: Options, say: Callable[[str], None]
    ) -> None:
        self._folder, self._model, self._options, self._say = folder, model, options, say
        self._links: dict[tuple[str, ...], Links] = {}
        self._said: tuple[Split, tuple[str, ...]] | None = None

    def plan(self, layout: Layout, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that the ranks need besides those `given`."""
        options, head = self._options, layout.by_rank[0]
        if has_key(given) and KEY_VARIABLE not in given and head is not layout.launcher:
            raise InputError(
                f"the server would run on {head.name} without your {KEY_VARIABLE}",
                f"Send it there with `-x {KEY_VARIABLE}`, or unset it.",
            )
        shares = hosts.find_shares(layout, variables.python_path(given))
        names = tuple(share.node.name for share in shares)
        # Once, so that the split does not change with the noise of a measurement.
        if names not in self._links:
            self._links[names] = hosts.measure_links(layout)
        ranks = [_describe_rank(rank, share, options) for rank, share in enumerate(shares)]
        wishes = Wishes(
            options.tensor_parallel_size, options.pipeline_parallel_size, _read_partition(given)
        )
        chosen, reason = split.choose(self._model, ranks, self._links[names], wishes)
        if self._said != (chosen, names):
            self._said = chosen, names
            self._say(_explain(chosen, reason, self._model, ranks))
        address = find_address(options)
        hosts.require_address(head, address)
        for_all = _for_all(chosen, address, shares, options)
        arguments = [
            [
                str(self._folder),
                *for_all,
                *_for_memory(rank, share, chosen, self._model, options),
                *options.words,
            ]
            for rank, share in enumerate(shares)
        ]
        return {
            **{name: value for name, value in _defaults(shares).items() if name not in given},
            **_with_our_plugin(given),
            PARTITION_VARIABLE: ",".join(map(str, chosen.layers)),
            protocol.CHILD_IS_RANK_VARIABLE: "1",
            ARGUMENTS_VARIABLE: json.dumps([address, arguments]),
        }


def has_key(given: Mapping[str, str]) -> bool:
    return bool(given.get(KEY_VARIABLE, os.environ.get(KEY_VARIABLE)))


def find_address(options: Options) -> Address:
    return Address(options.host or "127.0.0.1", options.port or 8000, options.uds)


def _usable_bytes(rank: int, share: Share) -> float:
    processes = _HEAD_PROCESS_BYTES if rank == 0 else _PROCESS_BYTES
    left = share.free - processes * share.is_main_memory - _CONTEXT_BYTES * share.is_on_gpu
    return min(left, _MOST_SHARE * share.total)


def _describe_rank(rank: int, share: Share, options: Options) -> Rank:
    on_gpu = max(_GPU_WORKING_BYTES, _GPU_WORKING_SHARE * share.total)
    room = _usable_bytes(rank, share) - (on_gpu if share.is_on_gpu else _WORKING_BYTES)
    if options.gpu_memory_utilization:
        room = min(share.free, options.gpu_memory_utilization * share.total)
    if not share.is_main_memory:
        room += options.cpu_offload_gb * (1 << 30)
    if not share.is_on_gpu:
        return Rank(share.node.name, room, _CPU_BANDWIDTH)
    if share.node.machine.is_jetson:
        return Rank(share.node.name, room, _JETSON_BANDWIDTH, _JETSON_LAUNCHING)
    return Rank(share.node.name, room, _GPU_BANDWIDTH)


def _read_partition(given: Mapping[str, str]) -> list[int] | None:
    if not (text := given.get(PARTITION_VARIABLE)):
        return None
    counts = [each.strip() for each in text.split(",")]
    if not all(each.isdecimal() and len(each) < 9 and int(each) for each in counts):
        raise InputError(
            f"{PARTITION_VARIABLE} is {excerpt(text)}",
            "Give each stage's number of layers, as in 10,22, or unset it.",
        )
    return list(map(int, counts))


def _explain(chosen: Split, reason: str, model: Model, ranks: Sequence[Rank]) -> str:
    lines = [f"the model runs as {chosen.name}, since {reason}"]
    for number, rank in enumerate(ranks):
        lines.append(
            f"  {rank.host}: {chosen.layers_of(number)} of {model.layers} layers, "
            f"{chosen.weights_of(number, model) / 1e9:,.2f} GB of weights, "
            f"with room for {rank.room / 1e9:,.2f} GB"
        )
    if chosen.tensor == 1 < len(ranks) and 2 * model.bytes < ranks[0].room:
        lines.append(f"  It also fits on {ranks[0].host} alone, where one request is faster: -n 1.")
    return "\n".join(lines)


def _for_all(
    chosen: Split, address: Address, shares: Sequence[Share], options: Options
) -> list[str]:
    """These come before the user's words, so that a list among those ends where it should."""
    settings = {
        "tensor-parallel-size": chosen.tensor,
        "pipeline-parallel-size": len(chosen.layers),
        "host": address.host,
        "port": address.port,
    }
    # vLLM would refuse to start if the cache cannot hold a request of the model's full length.
    settings |= {} if options.max_model_len else {"max-model-len": "auto"}
    if not options.max_num_seqs and min(share.total for share in shares) < _SMALL_BOARD_BYTES:
        settings["max-num-seqs"] = _REQUESTS_AT_ONCE
    return [f"--{name}={value}" for name, value in settings.items()]


def _for_memory(
    rank: int, share: Share, chosen: Split, model: Model, options: Options
) -> list[str]:
    """vLLM's own default is most of all memory, which a board that has a desktop does not have."""
    if options.gpu_memory_utilization:
        return []
    usable = _usable_bytes(rank, share)
    words = [f"--gpu-memory-utilization={usable / share.total:.4f}"]
    if share.is_on_gpu or options.kv_cache_memory_bytes:
        return words
    # On the CPU, vLLM fills its cache with zeros, so that it takes all of it from the start.
    heads = max(1, model.key_heads // chosen.tensor)
    per_token = 2 * chosen.layers_of(rank) * heads * model.head_width * model.number_bytes
    spare = usable - chosen.weights_of(rank, model)
    cache = min(spare / 2, _REQUESTS_AT_ONCE * model.context * per_token)
    return [*words, f"--kv-cache-memory-bytes={cache:.0f}"]


def _defaults(shares: Sequence[Share]) -> dict[str, str]:
    # vLLM would report on the hosts to its makers.
    chosen = {"VLLM_NO_USAGE_STATS": "1"}
    return chosen if shares[0].is_on_gpu else chosen | {"PYTORCH_MPI_REPLACES": "nccl,gloo"}


def _with_our_plugin(given: Mapping[str, str]) -> dict[str, str]:
    """If this variable is set, vLLM loads no plug-in that it does not name."""
    listed = given.get("VLLM_PLUGINS")
    return {} if listed is None else {"VLLM_PLUGINS": f"{listed},pytorch_mpi".lstrip(",")}
