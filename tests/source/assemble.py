"""Assembles PyTorch 2.6.0's source tree from Debian's packages, for where upstream is out of reach.

    python tests/source/assemble.py FOLDER

Debian leaves out `third_party`. This puts back what the flags in quick.yaml need.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from mpiforge.config.sources import Source
from mpiforge.planning.source_cache import fetch
from mpiforge.settings import default_cache

PYBIND11 = "pybind11==2.13.6"
# Half of all files, which every build would hash and copy for nothing.
UNUSED = (
    "test",
    "third_party/eigen/doc",
    "third_party/flatbuffers/tests",
    "third_party/nlohmann/docs",
    "third_party/nlohmann/tests",
    "third_party/onnx/onnx/backend/test/data",
    "third_party/protobuf/java",
)


def unpack(archive, folder):
    """Most archives have one folder around their files, and Gloo's has none."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        subprocess.run(["tar", "-xf", archive, "-C", scratch], check=True)
        first, *others = Path(scratch).iterdir()
        folder.mkdir(exist_ok=True)
        for entry in list((Path(scratch) if others else first).iterdir()):
            entry.rename(folder / entry.name)


def replace(path, pattern, new):
    text, count = re.subn(pattern, new, path.read_text())
    assert count == 1, f"{pattern} stands {count} times in {path}"
    path.write_text(text)


def assemble(tree):
    tree.mkdir(parents=True)
    parts = yaml.safe_load(Path(__file__).with_name("debian_parts.yaml").read_text())
    for folder, (file, sha256) in parts.items():
        source = Source(Path(file).parent.name, "for PyTorch", "debian", file, sha256)
        unpack(fetch(source, default_cache()), tree / folder)

    third_party, debian = tree / "third_party", tree / "debian"
    for name in ("kineto", "pocketfft"):
        shutil.copytree(debian / name, third_party / name)
    patch = debian / "patches/2100-remove-opentelemetry.patch"
    subprocess.run(["patch", "-p1", "-i", patch], cwd=tree, check=True)
    for folder in ("debian", *UNUSED):
        shutil.rmtree(tree / folder)

    # Only its headers are used, and they are the same in its own wheel.
    with tempfile.TemporaryDirectory() as site:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", site, PYBIND11]
        subprocess.run(pip, check=True)
        shutil.copytree(Path(site, "pybind11/include"), third_party / "pybind11/include")

    # The parts that are switched off are missing.
    replace(tree / "setup.py", r"(?m)^    check_submodules\(\)\n", "")
    # Without TensorPipe, `import torch` fails on the RPC module.
    for package in ("rpc", "optim"):
        module = tree / "torch/distributed" / package / "__init__.py"
        replace(module, r'hasattr\(torch\._C, "_rpc_init"\)', "False")
    # Debian's FlatBuffers is 23.5, which reads code generated for 23.3.
    generated = tree / "torch/csrc/jit/serialization/mobile_bytecode_generated.h"
    replace(generated, r"(?s)static_assert\(FLATBUFFERS_VERSION_MAJOR.*?\);\n", "")
    # Code from Debian's newer Protobuf needs the `constexpr` that this script removes.
    replace(tree / "cmake/ProtoBufPatch.cmake", '"PROTOBUF_CONSTEXPR"', '"NOTHING_TO_REMOVE"')
    with (tree / "caffe2/CMakeLists.txt").open("a") as lists:
        lists.write(Path(__file__).with_name("larger_headers.cmake").read_text())


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    if destination.exists():
        sys.exit(f"error: {destination} exists. Name a new folder.")
    assemble(destination)
