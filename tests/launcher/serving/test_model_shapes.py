"""What `serve` makes of a model's files."""

import json

import llama
import pytest

from pytorch_mpi.errors import InputError
from pytorch_mpi.serving import model, options

WEIGHTS = {"model.safetensors": llama.BYTES}


def describe(config=llama.CONFIG, sizes=WEIGHTS, words=""):
    return model.describe(config, sizes, options.read(words.split()))


def test_the_weights_divide_into_layers_and_tables(tmp_path):
    folder, found = model.find(str(llama.write(tmp_path)), options.Options())
    assert (folder, found.bytes, found.table_bytes) == (tmp_path, llama.BYTES, llama.TABLE_BYTES)
    assert found.layer_bytes == pytest.approx(llama.LAYER_BYTES, rel=1e-4)
    assert (found.heads, found.key_heads, found.head_width) == (32, 8, 128)


def test_weights_in_further_formats_do_not_count():
    others = ["consolidated.safetensors", "pytorch_model.bin", "original/a.pth", "q4.gguf"]
    assert describe(sizes=WEIGHTS | dict.fromkeys(others, 10**10)).bytes == llama.BYTES


@pytest.mark.parametrize(
    ("changes", "words", "of_layers", "of_tables"),
    [
        ({}, "--dtype float32", 2, 2),
        ({}, "-q fp8", 0.5, 1),
        ({}, "--quantization=bitsandbytes", 0.25, 1),
        ({"quantization_config": {"bits": 4}}, "-q awq", 1, 1),
    ],
)
def test_the_size_is_that_in_memory(changes, words, of_layers, of_tables):
    found = describe(llama.CONFIG | changes, words=words)
    assert found.layer_bytes == pytest.approx(of_layers * llama.LAYER_BYTES, rel=1e-4)
    assert found.table_bytes == of_tables * llama.TABLE_BYTES


def test_gpt2s_names_are_understood_and_its_float32_is_halved():
    config = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_inner": None, "vocab_size": 50257}
    found = describe(config, {"model.safetensors": 4 * 124_439_808})
    assert found.bytes == 2 * 124_439_808
    assert (found.layers, found.key_heads, found.inner_width) == (12, 12, 3072)
    assert found.vocabulary == 50304


def test_a_language_model_within_another_and_its_experts_are_found():
    inner = llama.CONFIG | {"num_local_experts": 8, "num_experts_per_tok": 2, "torch_dtype": None}
    found = describe({"text_config": inner, "dtype": "bfloat16", "hidden_size": 1})
    assert (found.width, found.bytes, found.share_read) == (4096, llama.BYTES, 0.25)


def test_every_stage_of_other_families_holds_the_tables_and_the_encoders():
    images = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304}
    found = describe(llama.CONFIG | {"model_type": "gemma3", "vision_config": images})
    # SigLIP's 400 million parameters.
    assert found.encoder_bytes == pytest.approx(2 * 4.1e8, rel=0.01)
    assert found.bytes_beside_layers(1, 3) == 2 * llama.TABLE_BYTES + found.encoder_bytes
    assert (found.bytes, describe().bytes_beside_layers(1, 3)) == (llama.BYTES, 0)


@pytest.mark.parametrize("scales", [{"group_size": 128}, {"weight_block_size": [128, 128]}])
def test_features_that_share_a_scale_stay_on_one_rank(scales):
    found = describe(llama.CONFIG | {"intermediate_size": 29568, "quantization_config": scales})
    assert found.obstacle_to(2) == "its 231 groups of inner features do not divide by 2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_opens_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps(llama.CONFIG, indent=1).replace("\n", "\r\n")
    (llama.write(tmp_path) / "config.json").write_bytes(text.encode(encoding))
    assert model.find(str(tmp_path), options.Options())[1].layers == 32


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "Expecting value"),
        ("[]", "it holds no settings"),
        ('{"depths": [2, 2]}', "it gives no num_hidden_layers"),
        (
            json.dumps(llama.CONFIG | {"hidden_size": "wide"}),
            "it gives no embed_dim or hidden_size",
        ),
        (json.dumps(llama.CONFIG | {"num_hidden_layers": 10**9}), "over 10,000 layers"),
    ],
)
def test_a_folder_without_a_transformer_is_named(tmp_path, text, cause):
    config = llama.write(tmp_path) / "config.json"
    config.unlink() if text is None else config.write_text(text)
    with pytest.raises(InputError, match=f"cannot tell the shape of .*{cause}"):
        model.find(str(tmp_path), options.Options())
