"""The program of the doctor's trial jobs. Each rank prints what it finds as it goes."""

import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path

from pytorch_mpi import jetson, mpi_installation, mpirun, settings
from pytorch_mpi.cluster import protocol
from pytorch_mpi.doctor import mpi_libraries

_ELEMENTS = 1 << 20
_SECONDS_TO_MEASURE = 0.5


def send(**facts: object) -> None:
    os.write(1, protocol.encode({"rank": int(os.environ["RANK"]), **facts}))


def load() -> bool:
    """Report what is loaded, and return whether there is a GPU."""
    import torch

    from pytorch_mpi.torch import extension

    send(torch=f"{torch.__version__}, {Path(torch.__file__).parent}", cuda=torch.version.cuda)
    extension.load()
    has_gpu = bool(torch.cuda.is_available())
    has_rdma = any(Path("/sys/class/infiniband").glob("*"))
    mpi, ucx = mpi_installation.find_loaded("libmpi"), mpi_installation.find_loaded("libucp")
    send(
        mpi={path: mpi_libraries.mpi_version(path) for path in mpi},
        ucx={path: mpi_libraries.ucx_version(path) for path in ucx},
        mpirun=os.path.realpath(mpirun.find_path() or ""),
        missing=[
            name
            for path in mpi
            for name in mpi_libraries.find_missing(
                Path(path).parent, has_gpu=has_gpu, has_rdma=has_rdma
            )
        ],
        machine=platform.machine(),
        closed_devices=find_closed_devices(),
        has_gpu_driver=any(
            map(os.path.exists, ("/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/nvmap"))
        ),
        hides_gpus=os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"),
    )
    return has_gpu


def find_closed_devices(root: Path = Path("/")) -> dict[str, int]:
    """Return the GPU's device files that this user may not open, each with its group."""
    names = ["nvidiactl", "nvidia-uvm", "nvmap", "nvhost-ctrl-gpu", "nvgpu/igpu0/ctrl"]
    if jetson.is_jetson(root):
        names.append("dri/renderD*")
    found = (path for name in names for path in sorted(root.glob(f"dev/{name}")))
    return {str(path): path.stat().st_gid for path in found if not os.access(path, os.R_OK)}


def _try_gpu() -> str:
    """Run a kernel and a cuBLAS call, and return the device."""
    import torch

    from pytorch_mpi.torch import cuda_startup

    index = cuda_startup.local_gpu()
    torch.cuda.set_device(index)
    major, minor = torch.cuda.get_device_capability()
    built_for = " ".join(torch.cuda.get_arch_list())
    send(gpu=f"{torch.cuda.get_device_name()} (sm_{major}{minor}), with code for {built_for}")
    twos = torch.ones(8, 8, device=f"cuda:{index}") * 2
    if (twos @ twos).sum().item() != 4 * 8**3:
        raise ArithmeticError("a matrix product came out wrong")
    return f"cuda:{index}"


def _measure(device: str) -> None:
    import torch
    import torch.distributed as dist

    settings.read()  # A bad value must show before it is replaced.
    # The pattern would flatter a codec, and a lossy one would fail the check.
    os.environ["PYTORCH_MPI_COMPRESSION"] = "off"
    dist.init_process_group("mpi")
    rank, size = dist.get_rank(), dist.get_world_size()
    pattern = torch.arange(_ELEMENTS, device=device, dtype=torch.float32) % 251
    summed, copied = pattern + rank, pattern + rank
    dist.all_reduce(summed)
    # Reductions always go through the host, so only this tries CUDA-aware MPI.
    dist.broadcast(copied, 0)
    if not (summed.equal(pattern * size + sum(range(size))) and copied.equal(pattern)):
        raise ArithmeticError("the values arrived wrong")

    def bytes_per_second(collective: Callable[[], object]) -> float:
        dist.barrier()
        started, calls, elapsed = time.perf_counter(), 0, torch.zeros(1)
        while elapsed.item() < _SECONDS_TO_MEASURE:
            collective()
            calls += 1
            # Every rank must stop after the same call.
            dist.all_reduce(elapsed.fill_(time.perf_counter() - started), dist.ReduceOp.MAX)
        return float(calls * pattern.nbytes / elapsed.item())

    send(
        all_reduce=bytes_per_second(lambda: dist.all_reduce(summed, dist.ReduceOp.MAX)),
        broadcast=bytes_per_second(lambda: dist.broadcast(copied, 0)),
        bytes=pattern.nbytes,
        device=device,
    )
    dist.destroy_process_group()


def main() -> None:
    step = "load"
    try:
        has_gpu = load()
        step = "gpu"
        device = _try_gpu() if has_gpu else "cpu"
        step = "transfer"
        send(ready=True)
        _measure(device)
    except Exception as error:
        send(failed_step=step, error=f"{type(error).__name__}: {error}")
        sys.exit(1)
