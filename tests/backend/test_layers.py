"""The build refuses a layer that names one above it."""

import shutil
import subprocess

import jobs
import pytest

BACKEND = jobs.HERE.parents[1] / "backend"


@pytest.mark.parametrize(
    ("file", "line", "is_refused"),
    [
        ("core/base/call.hpp", "#include <c10/core/ScalarType.h>", True),
        ("core/executor/mailbox.cpp", '#include "comm/request.hpp"', True),
        ("comm/progress.cpp", "#include <mpi.h>", True),
        ("comm/request.hpp", "at::Tensor tensor;", True),
        ("mpi/runtime.cpp", '#include "torch/errors.hpp"', True),
        ("mpi/runtime.cpp", "// As PyTorch does.", True),
        ("mpi/runtime.cpp", "Format::Stored pytorch_mpi::value = map.at(1);", False),
    ],
)
def test_a_lower_layer_cannot_name_a_higher_one(tmp_path, file, line, is_refused):
    sources = shutil.copytree(BACKEND / "csrc", tmp_path / "csrc")
    with (sources / file).open("a") as source:
        print(line, file=source)
    command = ["cmake", f"-DCSRC={sources}", "-P", BACKEND / "cmake/Layers.cmake"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode != 0, file in done.stderr) == (is_refused, is_refused), done.stderr
