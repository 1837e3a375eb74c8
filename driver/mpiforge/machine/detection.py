"""Describes a machine from its files, and chooses its target."""

import json
import platform
import re
import shutil
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from mpiforge.base import conda, process
from mpiforge.base.files import read_system_file
from mpiforge.config import Target
from mpiforge.config.machines import FACTS, Board, Machines
from mpiforge.config.matching import version_key
from mpiforge.errors import MpiforgeError

_MACHINE_NAMES = {"amd64": "x86_64", "x86-64": "x86_64", "x64": "x86_64", "arm64": "aarch64"}


@dataclass(frozen=True)
class Host:
    machine: str
    family: str
    l4t: str | None
    jetpack: str | None
    gpu: bool
    gpu_arch: str | None
    gpu_driver: str | None
    cuda_toolkit: str | None
    container: bool
    target: str | None = None
    reason: str = ""


def detect(machines: Machines, root: Path = Path("/"), machine: str | None = None) -> Host:
    machine = (machine or platform.machine()).lower()
    machine = _MACHINE_NAMES.get(machine, machine)
    l4t = _l4t(root)
    board = _board(machines, root) if machine != "x86_64" else None
    driver = _find(
        r"Kernel Module.*?\s(\d+(?:\.\d+)+)", read_system_file(root / "proc/driver/nvidia/version")
    )
    gpu = bool(l4t or board or driver or (root / "usr/lib/wsl/lib/libcuda.so.1").exists())
    gpu_arch = board.gpu_arch if board else _only_gpu_of(machines, l4t)
    if gpu and not gpu_arch and root == Path("/"):
        gpu_arch = _ask_nvidia_smi()
    jetpack, remark = _jetpack(machines, l4t)
    unnamed = "jetson" if l4t else "x86" if machine == "x86_64" else "other"
    host = Host(
        machine=machine,
        family=board.family if board else unnamed,
        l4t=l4t,
        jetpack=jetpack,
        gpu=gpu,
        gpu_arch=gpu_arch,
        gpu_driver=driver,
        cuda_toolkit=_toolkit(root),
        container=any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv")),
    )
    facts = {name: None if (v := getattr(host, name)) is None else str(v) for name in FACTS}
    choice = next((choice for choice in machines.choices if choice.match.holds(facts)), None)
    if not choice:
        return replace(host, reason="No target is listed for this kind of machine.")
    reason = f"{choice.reason} {remark}".strip() if choice.target else choice.reason
    return replace(host, target=choice.target, reason=reason)


def virtual_packages_for(target: Target) -> dict[str, str]:
    """Return the virtual packages that a target's machines have and this one lacks."""
    virtual = {}
    if not target.is_native and "glibc" in target.variant:
        virtual["__glibc"] = target.variant["glibc"]
    if target.gpu_archs and not (target.is_native and conda.has_cuda()):
        virtual["__cuda"] = target.cuda
    return virtual


def _find(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None


def _l4t(root: Path) -> str | None:
    release = read_system_file(root / "etc/nv_tegra_release")
    if found := re.search(r"R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)", release):
        return f"{found[1]}.{found[2]}"
    for package in read_system_file(root / "var/lib/dpkg/status").split("\n\n"):
        if re.search(r"(?m)^Package: nvidia-l4t-core$", package) and " ok installed" in package:
            return _find(r"(?m)^Version: (\d+(?:\.\d+)+)", package)
    return None


def _board(machines: Machines, root: Path) -> Board | None:
    texts = [
        read_system_file(root / name)
        for name in (
            "proc/device-tree/compatible",
            "proc/device-tree/model",
            # Where a container hides the device tree, its launcher may leave the model here.
            "tmp/nv_jetson_model",
            "sys/class/dmi/id/product_name",
            "sys/class/dmi/id/product_family",
        )
    ]
    texts += [
        ":".join(
            read_system_file(device / part).strip().removeprefix("0x")
            for part in ("vendor", "device")
        )
        for device in root.glob("sys/bus/pci/devices/*")
    ]
    names = [name.strip().lower() for text in texts for name in re.split(r"[\0\n]", text)]
    for board in machines.boards:
        if any(fnmatchcase(name, glob.lower()) for glob in board.names for name in names):
            return board
    return None


def _only_gpu_of(machines: Machines, l4t: str | None) -> str | None:
    """Return the GPU of the one board that runs this L4T series, if there is just one."""
    series = (l4t or "").partition(".")[0]
    boards = [board for board in machines.boards if series in board.l4t]
    return boards[0].gpu_arch if len(boards) == 1 else None


def _jetpack(machines: Machines, l4t: str | None) -> tuple[str | None, str]:
    """Return the JetPack release, and a remark if the L4T release is not listed."""
    if l4t is None:
        return None, ""
    for listed, jetpack in machines.jetpacks.items():
        if version_key(listed) == version_key(l4t):
            return jetpack, ""
    return None, f"L4T {l4t} is not a listed release, so it is treated like others of its series."


def _toolkit(root: Path) -> str | None:
    try:
        text = str(
            json.loads(read_system_file(root / "usr/local/cuda/version.json"))["cuda"]["version"]
        )
    except (ValueError, LookupError, TypeError):
        text = read_system_file(root / "usr/local/cuda/version.txt")
    return _find(r"(\d+\.\d+)", text) or header_version(root / "usr/local/cuda")


def header_version(toolkit: Path) -> str | None:
    """Return the CUDA version that a toolkit's cuda.h declares."""
    number = _find(r"#define CUDA_VERSION\s+(\d+)", read_system_file(toolkit / "include/cuda.h"))
    return f"{int(number) // 1000}.{int(number) % 1000 // 10}" if number else None


def _ask_nvidia_smi() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        answer = process.capture(
            [program, "--query-gpu=compute_cap", "--format=csv,noheader"], timeout=10
        )
    except MpiforgeError:
        return None
    return _find(r"(?m)^(\d+\.\d+)\s*$", answer.stdout)
