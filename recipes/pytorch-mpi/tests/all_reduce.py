"""all_reduce.py RANKS DEVICE: they all-reduce there, importing nothing but torch."""

import sys

import torch
import torch.distributed as dist

size, device = int(sys.argv[1]), sys.argv[2]
assert dist.is_mpi_available()
dist.init_process_group("mpi")
assert (dist.get_backend(), dist.get_world_size()) == ("mpi", size)
rank = dist.get_rank()

if device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
sums = [size * index + sum(range(size)) for index in range(5)]
for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
    values = torch.arange(rank, rank + 5, dtype=dtype).to(device)
    dist.all_reduce(values)
    assert values.tolist() == sums, f"{dtype} on {device}: {values}"

dist.barrier()
if rank == 0:
    print(f"{size} ranks have all-reduced on {values.device.type}")
dist.destroy_process_group()
