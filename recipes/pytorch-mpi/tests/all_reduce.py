"""Four ranks all-reduce on every device that they have, importing nothing but torch."""

import torch
import torch.distributed as dist

assert dist.is_mpi_available()
dist.init_process_group("mpi")
assert dist.get_backend() == "mpi"
assert dist.get_world_size() == 4
rank = dist.get_rank()

devices = [torch.device("cpu")]
if torch.cuda.is_available():
    devices.append(torch.device("cuda", rank % torch.cuda.device_count()))
for device in devices:
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
        values = (torch.arange(5) + rank).to(device, dtype)
        dist.all_reduce(values)
        assert values.tolist() == [6, 10, 14, 18, 22], f"{dtype} on {device}: {values}"

dist.barrier()
if rank == 0:
    print("mpiforge: tested on a GPU" if len(devices) > 1 else "skipped CUDA: PyTorch sees no GPU")
dist.destroy_process_group()
