"""Trainer with LoRA, as it is written for one machine. Usage: OUTPUT

Dropout is on, so that a resumed run needs each rank's random state.
"""

import os
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


def collate(rows):
    time.sleep(0.1)
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
arguments = TrainingArguments(
    sys.argv[1],
    max_steps=60,
    save_steps=20,
    logging_steps=1,
    learning_rate=0.01,
    per_device_train_batch_size=2,
    disable_tqdm=True,
    use_cpu=True,
)
trainer = Trainer(model, arguments, collate, train_dataset=list(torch.randint(64, (100, 16))))
last = get_last_checkpoint(sys.argv[1]) if os.path.isdir(sys.argv[1]) else None  # noqa: PTH112
print("resuming from", last)
trainer.train(resume_from_checkpoint=last)
trainer.save_model()
