"""distilgpt2, and text to fine-tune it on. The model must be in Hugging Face's cache."""

import functools
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from names import MODEL
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

TOKENS_IN_BATCH = 64
HELD_OUT_BATCHES = 32
_STRETCHES = 64

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
os.environ["TOKENIZERS_PARALLELISM"] = "false"


@functools.cache
def batches() -> torch.Tensor:
    """Return Python's language reference, which every interpreter has, in shuffled rows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    words = " ".join(topics[name] for name in sorted(topics)).split()
    tokens = torch.tensor(tokenizer(" ".join(words)).input_ids)
    rows = tokens.unfold(0, TOKENS_IN_BATCH, TOKENS_IN_BATCH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def load() -> torch.nn.Module:
    """Return it without dropout, so that two runs can be compared."""
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=True).eval()


def loss_of(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return model(rows, labels=rows).loss


def gradients(*, autocast: bool) -> torch.Tensor:
    """Return this rank's gradients of two batches, end to end."""
    model = load()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = loss_of(model, batches().split(2)[dist.get_rank()])
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def sample(values: torch.Tensor, size: int) -> torch.Tensor:
    """Return so many bytes, in stretches that are spread evenly over the model."""
    length = size // values.element_size() // _STRETCHES
    return torch.cat([part[:length] for part in values.tensor_split(_STRETCHES)])


class Training:
    def __init__(self, wrapper: str, group: dist.ProcessGroup) -> None:
        self.model = self._parallel = load()
        if wrapper == "DDP":
            self._parallel = DistributedDataParallel(self.model, process_group=group)
        else:
            for module in (*self.model.transformer.h, self.model):
                fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, fused=True)
        self._rows = iter(batches()[HELD_OUT_BATCHES + dist.get_rank() :: group.size()].split(1))

    def step(self) -> float:
        self._optimizer.zero_grad()
        loss = loss_of(self._parallel, next(self._rows))
        loss.backward()
        self._optimizer.step()
        return float(loss.detach())

    def held_out_loss(self) -> float:
        own = batches()[dist.get_rank() : HELD_OUT_BATCHES : dist.get_world_size()]
        with torch.no_grad():
            loss = loss_of(self.model, own)
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        return float(loss)
