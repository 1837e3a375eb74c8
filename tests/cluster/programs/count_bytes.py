"""All-reduces 8 MiB. Prints the time of each call, and what each interface sent, in tensors."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

CALLS = 15


def sent():
    dist.barrier()
    counters = Path("/sys/class/net").glob("*/statistics/tx_bytes")
    counts = {path.parents[1].name: int(path.read_text()) for path in counters}
    dist.barrier()
    return counts


os.environ["PYTORCH_MPI_COMPRESSION"] = "off"
dist.init_process_group("mpi")
size = dist.get_world_size()
values = [torch.rand(1 << 21, generator=torch.manual_seed(rank)) for rank in range(size)]
before, seconds = sent(), []
for _ in range(CALLS):
    tensor = values[dist.get_rank()].clone()
    dist.barrier()
    started = time.monotonic()
    dist.all_reduce(tensor)
    seconds.append(time.monotonic() - started)
    assert tensor.equal(sum(values))
shares = {name: (count - before[name]) / CALLS / tensor.nbytes for name, count in sent().items()}
# Gloo and the store need a network that reaches all.
dist.barrier(dist.new_group(backend="gloo"))
facts = {"RANK": dist.get_rank(), "seconds": sorted(seconds), "sent": shares}
os.write(1, f"{json.dumps(facts)}\n".encode())
dist.destroy_process_group()
