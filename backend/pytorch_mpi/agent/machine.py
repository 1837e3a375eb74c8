"""What a host says about itself."""

import ctypes
import hashlib
import importlib.metadata
import os
import random
import socket
from contextlib import suppress
from pathlib import Path

from pytorch_mpi import jetson
from pytorch_mpi.agent import interfaces, listeners, packages
from pytorch_mpi.agent.calls import remote
from pytorch_mpi.agent.sysfs import read_setting
from pytorch_mpi.cluster.records import SHARED_MEMORY, Machine

# Below the kernel's own choices, so that no connection takes it before rank 0 does.
_MASTER_PORTS = range(20_000, 30_000)
# The job's own stack. The other packages are compared less strictly.
CONDA_PACKAGES = ("python", "pytorch", "pytorch-mpi", "openmpi", "ucx", "mpi4py", "deepspeed")
WHEELS = ("torch", "pytorch-mpi", "mpi4py", "deepspeed")


@remote
def describe(folder: str, script: str | None) -> Machine:
    """`folder` is where the job is to run."""
    temporary = os.environ.get("TMPDIR") or "/tmp"
    with listeners.bind("", random.sample(_MASTER_PORTS, 100)) as free:
        master_port = free.getsockname()[1]
    return Machine(
        master_port=master_port,
        hostname=socket.gethostname(),
        identity=identity(),
        interfaces=interfaces.find(),
        infiniband_ports=interfaces.find_infiniband(),
        is_jetson=jetson.is_jetson(),
        ssh_addresses=os.environ.get("SSH_CONNECTION", "").split()[::2],
        gpus=count_gpus(),
        builds=_builds(),
        temporary_folder=temporary,
        free_bytes=_free_bytes(folder, temporary, SHARED_MEMORY),
        allows_cross_memory_attach=allows_cross_memory_attach(),
        master_addr=os.environ.get("MASTER_ADDR"),
        has_folder=os.access(folder, os.X_OK),
        has_script=bool(script and os.access(Path(folder, script), os.R_OK)),
    )


def identity() -> str:
    boot = read_setting(Path("/proc/sys/kernel/random/boot_id"))
    return _digest(f"{boot} {Path('/proc/self/ns/net').stat().st_ino}".encode())


def _builds() -> dict[str, str]:
    builds = {name: each for name, each in packages.of_conda().items() if name in CONDA_PACKAGES}
    # pip's too, since a wheel in ~/.local hides a conda package.
    for name in WHEELS:
        with suppress(importlib.metadata.PackageNotFoundError):
            builds[f"Python's {name}"] = importlib.metadata.version(name)
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    builds["pytorch-mpi's code"] = _digest(b"".join(path.read_bytes() for path in sources))
    return builds


def list_visible_gpus() -> list[str] | None:
    """Return None if nothing hides any."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if visible is None else visible.replace(",", " ").split()


def count_gpus(root: Path = Path("/")) -> int:
    visible = list_visible_gpus()
    # A Jetson has one GPU, however many numbered devices its release gives that.
    devices = 1 if jetson.is_jetson(root) else len(list(root.glob("dev/nvidia[0-9]*")))
    return devices if visible is None else min(devices, len(visible))


def _free_bytes(*folders: str) -> dict[str, int]:
    free = {}
    for folder in folders:
        with suppress(OSError):
            # shutil.disk_usage overlooks a disk that has run out of inodes.
            disk = os.statvfs(folder)
            is_out_of_files = disk.f_files and not disk.f_favail
            free[folder] = 0 if is_out_of_files else disk.f_bavail * disk.f_frsize
    return free


def allows_cross_memory_attach() -> bool:
    """Containers often deny the system call, and Open MPI finds that out only in mid-transfer."""
    source, target = ctypes.c_char(), ctypes.c_char()
    remote, local = ((ctypes.c_size_t * 2)(ctypes.addressof(each), 1) for each in (source, target))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    copied = ctypes.CDLL(None).process_vm_readv(os.getpid(), local, one, remote, one, no_flags)
    return bool(copied == 1)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
