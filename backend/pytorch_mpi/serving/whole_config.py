"""Prints a model's configuration with transformers' defaults, which a config.json may leave out.

It has a process of its own, since the launcher would keep PyTorch in memory while the model runs.
"""

import sys


def main() -> None:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=False, local_files_only=True)
    print(config.to_json_string(use_diff=False))
