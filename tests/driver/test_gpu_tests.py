"""A GPU that is faulty, or closed to the user, does not keep a package out of the channel."""

import json
import os

import pytest
import yaml
from forge import TARGET

from mpiforge.machine import gpu_access

GPU_TARGET = "x86gpu-cu129-py312-torch2.13"
FAILS_ON_A_GPU = 'test -z "${CUDA_VISIBLE_DEVICES-unset}"; echo "mpiforge: tested on a GPU"'
# Without its capabilities, not even the namespace's root may open a file of mode 0.
WITH_A_CLOSED_DEVICE = """
    mkdir dev
    for name in null urandom; do touch dev/$name; mount --bind /dev/$name dev/$name; done
    ln -s /proc/self/fd dev/fd
    install -m 0 /dev/null dev/nvmap
    mount --rbind dev /dev
    exec setpriv --bounding-set=-all "$@"
"""


def test_a_failure_names_the_option_that_goes_on_without_the_gpu(forge):
    forge.recipe("app", test=FAILS_ON_A_GPU)
    forge.env["MPIFORGE_TARGET"] = GPU_TARGET
    assert "--no-gpu-tests" in forge.error("build", status=1)
    assert forge.names() == []
    assert [record["level"] for record in forge.json("build", "--no-gpu-tests")] == ["tested"]
    assert forge.names() == ["app"]
    assert "--no-gpu-tests" in forge.run("test", status=1).stderr
    assert forge.json("test", "--no-gpu-tests")[0]["level"] == "tested"


def test_the_option_is_not_offered_where_it_cannot_help(forge):
    forge.recipe("app", test="false")
    options = ("--target", GPU_TARGET, "--no-gpu-tests")
    assert "--no-gpu-tests" not in forge.error("build", *options, status=1)
    if not gpu_access.devices():
        assert "--no-gpu-tests" not in forge.error("build", "--target", TARGET, status=1)


def test_a_user_who_may_not_open_the_gpu_is_told_before_the_build(forge):
    forge.recipe("app", test=FAILS_ON_A_GPU)
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-ec", WITH_A_CLOSED_DEVICE, "-"]
    said = forge.run("build", "--target", GPU_TARGET, wrapper=wrapper).stderr
    assert "this user may not open /dev/nvmap" in said.partition("start  build")[0]
    assert "is ready (tested" in said


@pytest.mark.parametrize(
    ("present", "closed", "named"),
    [
        ("nvidiactl nvidia-uvm", "", ""),
        ("nvidiactl nvidia-uvm", "nvidia-uvm", "nvidia-uvm"),
        ("nvidiactl dri/renderD128", "dri/renderD128", ""),
        ("nvmap dri/renderD128", "dri/renderD128", "dri/renderD128"),
        ("nvmap nvgpu/igpu0/ctrl nvgpu/igpu0/dbg", "nvgpu/igpu0/dbg", ""),
    ],
)
def test_only_the_files_that_cuda_needs_count(tmp_path, monkeypatch, present, closed, named):
    group = os.getgid() or 44
    for path in (tmp_path / "dev" / name for name in present.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.chown(path, -1, group)
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path / "dev" / closed)
    said = gpu_access.refusal(tmp_path)
    if named:
        assert f"may not open {tmp_path}/dev/{named}, so" in said
        assert f"usermod -aG {group} " in said
    else:
        assert said == ""


def test_the_matrix_tests_another_systems_target_without_the_gpu(forge):
    forge.recipe("app", test=FAILS_ON_A_GPU, script="echo ${{ system }}")
    own = forge.json("detect")["target"]
    other = TARGET if own == GPU_TARGET else GPU_TARGET
    rows = json.loads(forge.run("matrix", own, other, "--json", status=1).stdout)
    assert [row["result"] for row in rows] == ["failed", "tested"]


def test_an_exported_workflow_keeps_the_option(forge):
    forge.use_real_recipes()
    workflow = forge.run("export", "workflow", "--no-gpu-tests", "--output", "-").stdout
    assert yaml.safe_load(workflow)["env"]["MPIFORGE_NO_GPU_TESTS"] == "1"
