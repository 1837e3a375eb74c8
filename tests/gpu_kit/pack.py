"""Packs what an x86 machine with a GPU and no network needs to build and test the backend.

Arguments go to `mpiforge build`, which makes Open MPI and UCX unless the channel has them.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from mpiforge.base import conda
from mpiforge.channel import Channel
from mpiforge.config.variants import load_config

REPOSITORY = Path(__file__).resolve().parents[2]
KIT = Path("build/gpu-kit.tar.xz")
MOST_BYTES = 50 << 20
SOURCES = [
    "backend",
    "benchmarks/gpu_step.py",
    "benchmarks/training.py",
    "recipes/pytorch-mpi/tests",
    "tests/backend",
    "tests/figures.py",
    "tests/skips.py",
    "docs/guides/libraries.md",
]
PYTHON_TOOLS = [
    "numpy==2.*",
    "pip",
    "pytest==9.*",
    "pytest-xdist==3.*",
    "scikit-build-core==0.11.*",
]
# The backend must link the C++ runtime that the machine's PyTorch has loaded.
LEFT_OUT = ["lib/libstdc++*", "lib/libgcc_s*", "lib/*.a", "share/doc", "share/man", "conda-meta"]


def add_mpi(prefix: Path, arguments: list[str]) -> None:
    channel = Path(os.environ.get("MPIFORGE_CHANNEL", "build/gpu-kit-channel"))
    command = [sys.executable, "-m", "mpiforge", "build", "openmpi", "--json", *arguments]
    built = subprocess.run([*command, "--channel", channel], stdout=subprocess.PIPE)
    if built.returncode:
        sys.exit(built.returncode)
    pins = [f"{r['package']} =={r['version']} {r['build']}" for r in json.loads(built.stdout)]
    config = load_config()
    packages = conda.solve(
        [*pins, "zstd"],
        [*Channel(channel).urls(), *config.channels],
        "linux-64",
        {"__cuda": "13.0"},
        constraints=[f"{name} <0.0a0" for name in config.exports.wheel.avoid],
    )
    # run.sh names the real place in variables.
    conda.install(packages, prefix, "linux-64", written_prefix="/nonexistent")
    for path in [path for pattern in LEFT_OUT for path in prefix.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def add_python_tools(folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target"]
    options = ["--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_28_x86_64"]
    subprocess.run(
        [*command, folder, *options, "--root-user-action=ignore", *PYTHON_TOOLS], check=True
    )


def add_sources(root: Path) -> None:
    listing = ["git", "ls-files", "-z", "-co", "--exclude-standard", *SOURCES]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0")[:-1]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(REPOSITORY / name, root / name)
    shutil.copy2(Path(__file__).with_name("run.sh"), root)


def main() -> None:
    KIT.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        add_mpi(root / "mpi", sys.argv[1:])
        add_python_tools(root / "tools")
        add_sources(root)
        with tarfile.open(KIT, "w:xz", preset=3) as archive:
            archive.add(root, "gpu-kit")
    size = KIT.stat().st_size
    print(f"{KIT}: {size / 2**20:.1f} MiB. Unpack it with `tar xf`, and run gpu-kit/run.sh.")
    if size >= MOST_BYTES:
        sys.exit(f"error: a kit must be under {MOST_BYTES >> 20} MiB. Add to LEFT_OUT.")


if __name__ == "__main__":
    main()
