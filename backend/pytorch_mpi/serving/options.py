"""Reads those of vLLM's options that bear on the split and on the server's address."""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from pytorch_mpi.cluster.host import checked_number
from pytorch_mpi.errors import CommandError, InputError, excerpt
from pytorch_mpi.findings import sanitize

# These would start or place vLLM's processes in another way than `serve` does.
_OURS = (
    ["--nnodes"],
    ["--node-rank", "-r"],
    ["--master-addr"],
    ["--master-port"],
    ["--headless"],
    ["--distributed-executor-backend"],
    ["--prefill-context-parallel-size", "-pcp"],
)
_MOST_CONFIG_BYTES = 1 << 20


@dataclass
class Options:
    """The names are vLLM's. None stands for what the user has not given."""

    # All of them, as they were given.
    words: list[str] = field(default_factory=list)
    config: Path | None = None
    host: str | None = None
    port: int | None = None
    uds: str | None = None
    ssl_certfile: str | None = None
    api_key: list[str] | None = None
    served_model_name: list[str] | None = None
    revision: str | None = None
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    dtype: str | None = None
    quantization: str | None = None
    max_model_len: str | None = None
    max_num_seqs: str | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: str | None = None
    cpu_offload_gb: float = 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(sanitize(message), "`vllm serve --help=all` describes vLLM's options.")


def read(words: Sequence[str]) -> Options:
    words = list(words)
    first = _parse(words)
    if not first.config:
        first.words = words
        return first
    config = first.config.absolute()
    options = _parse([*_read_config(config), *words])
    # The other hosts may lack this folder. vLLM overlooks any other spelling of this option.
    _, others = _parser("--config").parse_known_args(words)
    options.words, options.config = ["--config", str(config), *others], config
    return options


def _parser(*names: str) -> _Parser:
    """Like vLLM's, it takes abbreviations."""
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    for name in names:
        parser.add_argument(name)
    return parser


def _parse(words: Sequence[str]) -> Options:
    parser = _parser("--host", "--uds", "--ssl-certfile", "--revision", "--dtype")
    parser.add_argument("--config", type=Path)
    parser.add_argument("--port", type=port_number)
    parser.add_argument("--api-key", nargs="+")
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--tensor-parallel-size", "-tp", type=_size)
    parser.add_argument("--pipeline-parallel-size", "-pp", type=_size)
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--max-model-len")
    parser.add_argument("--max-num-seqs")
    parser.add_argument("--gpu-memory-utilization", type=fraction)
    parser.add_argument("--kv-cache-memory-bytes")
    parser.add_argument("--cpu-offload-gb", type=float)
    parser.add_argument("--data-parallel-size", "-dp", type=_size, dest="copies")
    for names in _OURS:
        parser.add_argument(*names, nargs="?", const="")
    found = vars(parser.parse_known_args(list(map(_with_dashes, words)))[0])
    for name, *_ in _OURS:
        if name[2:].replace("-", "_") in found:
            raise InputError(
                f"`serve` starts vLLM's processes itself, and so cannot take {name}",
                "Leave it out, and name the hosts with --hostfile.",
            )
    if found.pop("copies", 1) > 1:
        raise InputError(
            "`serve` runs one copy of the model, and so cannot take --data-parallel-size",
            "Start one server for each copy, each with its own hosts.",
        )
    return Options(**found)


def _with_dashes(word: str) -> str:
    return re.sub(r"^--[^.=]*", lambda name: name[0].replace("_", "-"), word)


def _size(text: str) -> int:
    return checked_number(text, "number of ranks", least=1)


def port_number(text: str) -> int:
    return checked_number(text, "port", least=1, most=65_535)


def fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(text)
    return float(text)


def _read_config(file: Path) -> Iterator[str]:
    try:
        import yaml
    except ImportError:
        raise CommandError(
            "--config needs PyYAML, which comes with vLLM", "Run `python -m pip install pyyaml`."
        ) from None
    try:
        if not file.is_file() or file.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError(f"it is no file of up to {_MOST_CONFIG_BYTES >> 20} MiB")
        if not isinstance(content := yaml.safe_load(file.read_bytes()), dict):
            raise ValueError("it holds no options")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        # PyYAML's own text quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1} is not YAML" if mark else sanitize(str(error))
        raise InputError(
            f"cannot read {excerpt(str(file))}: {cause}",
            "Write one of vLLM's options on each line, as in `max-model-len: 4096`.",
        ) from None
    for key, value in content.items():
        if value is True:
            yield f"--{key}"
        elif isinstance(value, list) and value:
            yield from (f"--{key}", *map(str, value))
        elif isinstance(value, str | int | float) and value is not False:
            yield f"--{key}={value}"
