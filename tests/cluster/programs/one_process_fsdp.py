"""Prints the losses of train_fsdp.py's training in float32 without torch.distributed, and then
the loss of the saved weights on the next batch beside its own."""

import json
import sys

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from train_fsdp import make_batch, make_blocks


def loss_of(model, step):
    inputs, targets = make_batch(step)
    return torch.nn.functional.mse_loss(model(inputs), targets)


steps = int(sys.argv[1])
model, saved, losses = torch.nn.Sequential(*make_blocks()), torch.nn.Sequential(*make_blocks()), []
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(1, steps + 1):
    loss = loss_of(model, step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
dcp_to_torch_save(f"runs/fsdp/step-{steps}", "runs/whole.pt")
saved.load_state_dict(torch.load("runs/whole.pt")["model"])
print(json.dumps([losses, *(loss_of(each, steps + 1).item() for each in (saved, model))]))
