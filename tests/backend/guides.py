"""What the tests of docs/guides/libraries.md share, on the CPU and on a GPU."""

import re

import jobs
import torch


def find(name):
    """Return the script of that name, and the command that follows it."""
    guide = (jobs.HERE.parents[1] / "docs/guides/libraries.md").read_text()
    return re.search(rf"(?s)(# {name}\n.*?)```\n\n```sh\n(.*?)\n```", guide).groups()


def small_llama(vocabulary):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, initializer_range=0.5, **sizes)
    return LlamaForCausalLM(config)


def assert_same_adapters(folder):
    from safetensors.torch import load_file

    alone, job = (
        load_file(folder / way / "lora/adapter_model.safetensors") for way in ("alone", "job")
    )
    # These start as zeros.
    alone, job = (
        torch.cat([each[key] for key in alone if "lora_B" in key]) for each in (alone, job)
    )
    assert (job - alone).norm() < 0.01 * alone.norm()
