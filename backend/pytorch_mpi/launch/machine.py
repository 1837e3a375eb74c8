"""What a node says about itself."""

import ctypes
import hashlib
import importlib.metadata
import os
import shutil
import site
import socket
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_mpi import jetson, mpi_installation
from pytorch_mpi.launch import interfaces, packages, rdma
from pytorch_mpi.launch.interfaces import Interface
from pytorch_mpi.launch.kernel import read_setting

SHARED_MEMORY = "/dev/shm"
OWN_CODE = "pytorch-mpi's code"

# The job's own stack. The other packages are compared less strictly.
CONDA_PACKAGES = ("python", "pytorch", "pytorch-mpi", "openmpi", "ucx", "mpi4py", "deepspeed")
WHEELS = ("torch", "pytorch-mpi", "mpi4py", "deepspeed")


class Machine(NamedTuple):
    hostname: str
    # The same for two names of one machine.
    identity: str
    interfaces: list[Interface]
    # The launcher's address and this machine's, if ssh started this process.
    ssh_addresses: list[str]
    gpus: int
    builds: dict[str, str]
    temporary_folder: str
    free_bytes: dict[str, int]
    allows_cross_memory_attach: bool
    master_addr: str | None
    has_folder: bool
    has_script: bool
    infiniband_ports: Sequence[str]
    is_jetson: bool

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Machine":
        machine = cls(**{name: fields[name] for name in cls._fields})
        return machine._replace(interfaces=[Interface(*each) for each in machine.interfaces])


def describe(folder: str, script: str | None) -> Machine:
    """`folder` is where the job is to run."""
    temporary = os.environ.get("TMPDIR") or "/tmp"
    return Machine(
        hostname=socket.gethostname(),
        identity=identity(),
        interfaces=interfaces.find(),
        infiniband_ports=rdma.find_infiniband(),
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


def programs_folder() -> Path:
    return Path(sys.executable).parent


def command_for_module(name: str) -> list[str]:
    """Unlike under `python -m`, a random.py in the current folder cannot hide Python's own."""
    without_folder = "import sys; sys.path[:] = filter(None, sys.path)"
    return [sys.executable, "-c", f"{without_folder}; from {name} import main; main()"]


def find_mpirun() -> str | None:
    """Prefer the one installed with this package, whether or not that folder is on PATH."""
    return _own_mpirun() or shutil.which("mpirun")


def find_conflicting_variables() -> list[str]:
    """An Open MPI that did not come with this package may well need such variables."""
    own = _own_mpirun()
    return mpi_installation.find_conflicting_variables(own) if own else []


def _own_mpirun() -> str | None:
    is_users = Path(__file__).is_relative_to(site.getusersitepackages())
    scheme = "posix_user" if is_users else sysconfig.get_default_scheme()
    # The system's Python lies beside the system's MPI, and pip's scripts go elsewhere.
    own = f"{sysconfig.get_path('scripts', scheme)}{os.pathsep}{programs_folder()}"
    return shutil.which("mpirun", path=own)


def _builds() -> dict[str, str]:
    builds = {name: each for name, each in packages.of_conda().items() if name in CONDA_PACKAGES}
    # pip's too, since a wheel in ~/.local hides a conda package.
    for name in WHEELS:
        with suppress(importlib.metadata.PackageNotFoundError):
            builds[f"Python's {name}"] = importlib.metadata.version(name)
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    builds[OWN_CODE] = _digest(b"".join(path.read_bytes() for path in sources))
    return builds


def count_gpus(root: Path = Path("/")) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # A Jetson has one GPU, however many numbered devices its release gives that.
    devices = 1 if jetson.is_jetson(root) else len(list(root.glob("dev/nvidia[0-9]*")))
    return devices if visible is None else min(devices, len(visible.replace(",", " ").split()))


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
