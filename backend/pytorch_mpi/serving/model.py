"""The shape and the size of a model, as its config.json and the sizes of its files give them."""

import functools
import json
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_mpi import interpreter
from pytorch_mpi.errors import InputError, excerpt
from pytorch_mpi.serving.options import Options
from pytorch_mpi.sync import models

_CONFIG = "config.json"
_MOST_CONFIG_BYTES = 16 << 20
_MOST_LAYERS = 10_000
# vLLM pads the vocabulary to a multiple of this before it divides it.
_VOCABULARY_STEP = 64
# vLLM leaves the embeddings out of a pipeline's middle for these. For others, it often does not.
_LEAN_FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
_COMPLETING_SECONDS = 120
# Each with the names that transformers' configurations have for it.
_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth"),
    "width": ("embed_dim", "hidden_size", "n_embd", "d_model", "n_embed"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "key_heads": ("num_key_value_heads", "num_kv_heads", "multi_query_group_num"),
    "head_width": ("head_dim",),
    "inner_width": ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim"),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
    "context": ("max_position_embeddings", "n_positions", "seq_length"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "experts_used": ("num_experts_per_tok", "experts_per_token"),
}


@dataclass(frozen=True)
class Model:
    """Its sizes are in bytes, once vLLM has loaded it."""

    layers: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    inner_width: int
    vocabulary: int
    context: int
    # Of one activation.
    number_bytes: int
    layer_bytes: float
    # Of the embeddings, and of the head that gives the logits.
    table_bytes: float
    # Whether one table does for both, on a stage that is the first and the last.
    is_tied: bool
    # Of the layers' weights. Below 1, each token is routed to some experts only.
    share_read: float = 1
    # Whether only a pipeline's first and last stages hold a table.
    is_lean: bool = True
    # Of the encoders for images and sound, which every stage holds.
    encoder_bytes: float = 0
    # So many inner features share a scale, if the model is quantized.
    group: int = 1

    @property
    def bytes(self) -> float:
        return self.layers * self.layer_bytes + self.bytes_beside_layers(0, 1)

    def bytes_beside_layers(self, stage: int, stages: int) -> float:
        tables = 1 if self.is_tied else 2
        if self.is_lean and stages > 1:
            tables = stage in (0, stages - 1)
        return tables * self.table_bytes + self.encoder_bytes

    def obstacle_to(self, ranks: int) -> str | None:
        """Say why vLLM cannot divide each layer among so many ranks, if it cannot."""
        counts = {
            "attention heads": self.heads,
            # Fewer than the ranks are copied.
            "key-value heads": ranks if ranks % self.key_heads == 0 else self.key_heads,
            "groups of " * (self.group > 1) + "inner features": -(-self.inner_width // self.group),
            "rows of embeddings": self.vocabulary,
        }
        uneven = (f"its {n:,} {what}" for what, n in counts.items() if n % ranks)
        return next((f"{each} do not divide by {ranks}" for each in uneven), None)


def find(name: str, options: Options) -> tuple[Path, Model]:
    """Also return the folder that it has, or will have. No weights are downloaded."""
    try:
        if Path(name).is_dir():
            folder = Path(name).absolute()
            sizes = models.sizes_in(folder)
        else:
            folder, sizes = models.preview(models.at_revision(name, options.revision), _CONFIG)
        if (file := folder / _CONFIG).stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError(f"it has over {_MOST_CONFIG_BYTES >> 20} MiB")
        config = json.loads(file.read_bytes())
        with suppress(ValueError):
            return folder, describe(config, sizes, options)
        return folder, describe(_with_defaults(folder) or config, sizes, options)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"cannot tell the shape of {excerpt(name)} from its {_CONFIG}: {error}",
            "Name a transformer in Hugging Face's format, or the folder that holds one.",
        ) from None


def _with_defaults(folder: Path) -> object:
    command = interpreter.command_for_module("pytorch_mpi.serving.whole_config")
    with suppress(subprocess.SubprocessError, ValueError):
        done = subprocess.run(
            [*command, folder],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_COMPLETING_SECONDS,
            check=True,
        )
        return json.loads(done.stdout)
    return None


def _read_number(config: Mapping[str, Any], what: str, default: int | None = None) -> int:
    given = (config.get(name) for name in _NAMES[what])
    if not (found := next((n for n in given if type(n) is int and 0 < n < 1 << 40), default)):
        raise ValueError(f"it gives no {' or '.join(_NAMES[what][:2])}")
    return found


def _count_encoders(config: Mapping[str, Any]) -> int:
    """Return about how many parameters they have, each as a plain transformer."""
    count = 0
    for part in map(config.get, ("vision_config", "audio_config")):
        if not isinstance(part, dict):
            continue
        with suppress(ValueError):
            width = _read_number(part, "width")
            inner = _read_number(part, "inner_width", 4 * width)
            count += _read_number(part, "layers") * width * (4 * width + 2 * inner)
    return count


def _read_group(quantization: Any) -> int:
    if not isinstance(quantization, dict):
        return 1
    block = quantization.get("weight_block_size")
    size = block[-1] if isinstance(block, list) and block else quantization.get("group_size")
    return size if type(size) is int and size > 0 else 1


def describe(config: Any, sizes: Mapping[str, int], options: Options) -> Model:
    if not isinstance(config, dict):
        raise ValueError("it holds no settings")
    # A model that also takes images or sound keeps its language model's settings apart.
    for part in ("text_config", "llm_config", "language_config"):
        if isinstance(config.get(part), dict):
            config = config | {key: each for key, each in config[part].items() if each is not None}

    number = functools.partial(_read_number, config)
    layers, width, heads = number("layers"), number("width"), number("heads")
    if layers > _MOST_LAYERS:
        raise ValueError(f"it has over {_MOST_LAYERS:,} layers")
    vocabulary = -(-number("vocabulary") // _VOCABULARY_STEP) * _VOCABULARY_STEP
    is_tied = bool(config.get("tie_word_embeddings", True))
    is_narrow = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
    is_quantized = bool(config.get("quantization_config"))
    stored = 2 if is_narrow or is_quantized else 4
    loaded = 4 if options.dtype in ("float32", "float") else 2
    table, files = vocabulary * width, _count_weights(sizes)
    encoders = _count_encoders(config)
    of_layers = max(files - (table * (1 if is_tied else 2) + encoders) * stored, files / 10)
    if not is_quantized:
        # vLLM quantizes as it loads, to 8 bits or to 4.
        of_layers *= (
            (1 if "8" in options.quantization else 0.5) if options.quantization else loaded
        ) / stored
    return Model(
        layers,
        width,
        heads,
        number("key_heads", heads),
        number("head_width", max(1, width // heads)),
        number("inner_width", 4 * width),
        vocabulary,
        number("context", 2048),
        loaded,
        of_layers / layers,
        table * loaded,
        is_tied,
        min(1, number("experts_used", 1) / number("experts", 1)),
        config.get("model_type") in _LEAN_FAMILIES,
        encoders * loaded,
        _read_group(config.get("quantization_config")),
    )


def _count_weights(sizes: Mapping[str, int]) -> int:
    names = [n for n in models.choose_files(list(sizes)) if models.is_weights(n) and "/" not in n]
    # Mistral's repositories hold the weights a second time, in a format of their own.
    names = [name for name in names if not name.startswith("consolidated")] or names
    if not (total := sum(sizes[name] for name in names)):
        raise ValueError("no weights lie beside it")
    return total
