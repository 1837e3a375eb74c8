"""Adds up one tensor from each rank. Run it with `mpirun -n 4 python all_reduce.py`."""

import torch
import torch.distributed as dist

dist.init_process_group("mpi")
rank, size = dist.get_rank(), dist.get_world_size()

device = f"cuda:{rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
tensor = torch.ones(4, device=device) * rank
dist.all_reduce(tensor)

# The newline is part of the text, so that the ranks' lines cannot be mixed.
print(f"rank {rank} of {size}: {tensor.tolist()}\n", end="")
dist.destroy_process_group()
