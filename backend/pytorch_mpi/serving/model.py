"""The shape and the size of a model, as its config.json and the sizes of its files give them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_mpi.errors import InputError, excerpt
from pytorch_mpi.serving.options import Options
from pytorch_mpi.sync import models

_CONFIG = "config.json"
_MOST_CONFIG_BYTES = 16 << 20
_MOST_LAYERS = 10_000
# vLLM pads the vocabulary to a multiple of this before it divides it.
_VOCABULARY_STEP = 64
# Each with the names that transformers' configurations have for it.
_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "width": ("hidden_size", "n_embd", "d_model", "n_embed"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "key_heads": ("num_key_value_heads", "num_kv_heads", "multi_query_group_num"),
    "head_width": ("head_dim",),
    "inner_width": ("intermediate_size", "n_inner", "ffn_dim"),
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
    # The first stage of a pipeline holds one such table, and so does the last.
    table_bytes: float
    # Whether one table does for both, on a stage that is the first and the last.
    is_tied: bool
    # Of the layers' weights. Below 1, each token is routed to some experts only.
    share_read: float = 1

    @property
    def bytes(self) -> float:
        return self.layers * self.layer_bytes + self.table_bytes * (1 if self.is_tied else 2)

    def obstacle_to(self, ranks: int) -> str | None:
        """Say why vLLM cannot divide each layer among so many ranks, if it cannot."""
        counts = {
            "attention heads": self.heads,
            # Fewer than the ranks are copied.
            "key-value heads": ranks if ranks % self.key_heads == 0 else self.key_heads,
            "inner features": self.inner_width,
            "rows of embeddings": self.vocabulary,
        }
        uneven = (f"its {n:,} {what}" for what, n in counts.items() if n % ranks)
        return next((f"{each} do not divide by {ranks}" for each in uneven), None)


def find(name: str, options: Options) -> tuple[Path, Model]:
    """Also return the folder that it has, or will have. No weights are downloaded."""
    if Path(name).is_dir():
        folder = Path(name).absolute()
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    else:
        folder, sizes = models.preview(models.at_revision(name, options.revision), _CONFIG)
    try:
        if (file := folder / _CONFIG).stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError(f"it has over {_MOST_CONFIG_BYTES >> 20} MiB")
        return folder, describe(json.loads(file.read_bytes()), sizes, options)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"cannot tell the shape of {excerpt(name)} from its {_CONFIG}: {error}",
            "Name a transformer in Hugging Face's format, or the folder that holds one.",
        ) from None


def describe(config: Any, sizes: Mapping[str, int], options: Options) -> Model:
    if not isinstance(config, dict):
        raise ValueError("it holds no settings")
    # A model that also takes images or sound keeps its language model's settings apart.
    for part in ("text_config", "llm_config", "language_config"):
        if isinstance(config.get(part), dict):
            config = config | {key: each for key, each in config[part].items() if each is not None}

    def number(what: str, default: int | None = None) -> int:
        given = (config.get(name) for name in _NAMES[what])
        if not (found := next((n for n in given if type(n) is int and 0 < n < 1 << 40), default)):
            raise ValueError(f"it gives no {_NAMES[what][0]}")
        return found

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
    of_layers = max(files - table * stored * (1 if is_tied else 2), files / 10)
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
    )


def _count_weights(sizes: Mapping[str, int]) -> int:
    names = [n for n in models.choose_files(list(sizes)) if models.is_weights(n) and "/" not in n]
    # Mistral's repositories hold the weights a second time, in a format of their own.
    names = [name for name in names if not name.startswith("consolidated")] or names
    if not (total := sum(sizes[name] for name in names)):
        raise ValueError("no weights lie beside it")
    return total
