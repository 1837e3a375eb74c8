"""The shape of Llama 3.1 8B, which has 8,030,261,248 parameters in bfloat16."""

import json

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
BYTES = 2 * 8_030_261_248
TABLE_BYTES = 2 * 128256 * 4096
# Four projections for attention, of which two are a quarter as wide, and three for the MLP.
LAYER_BYTES = 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)


def write(folder, **changes):
    """Its weights are a hole, and take no room."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    with (folder / "model.safetensors").open("wb") as weights:
        weights.truncate(BYTES)
    return folder
