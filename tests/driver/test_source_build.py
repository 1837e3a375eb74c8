"""PyTorch's `source` provider: its flags for each machine, and its checks after configure."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from forge import REPOSITORY, TARGET

from mpiforge.base import tools
from mpiforge.config.variants import load_config
from mpiforge.machine.selection import select_target, select_targets
from mpiforge.planning.plan import plan
from mpiforge.planning.resolve import resolve
from mpiforge.recipes.rendering import variant_text
from mpiforge.settings import Settings

RECIPE = REPOSITORY / "recipes/pytorch"


@pytest.fixture(scope="module")
def render(shared_cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("render")
    config = load_config()

    def rendered(target_id):
        target = select_target(Settings((target_id,), "source"), config)
        source = {"pytorch_url": "https://example.org/a.tar.gz", "pytorch_sha256": "0" * 64}
        (folder / "variant.yaml").write_text(variant_text({**target.variant, **source}))
        command = [
            *(tools.provision("rattler-build", shared_cache), "build", "--render-only"),
            *("-q", "-r", RECIPE, "-m", "variant.yaml", "--target-platform", target.platform),
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)[0]["recipe"]

    return rendered


@pytest.mark.parametrize(
    ("target", "archs", "toolkit", "gcc", "nccl"),
    [
        ("jp5-cu122-py310-torch2.6", "7.2 8.7", "system aarch64-linux", 12, False),
        ("jp6-cu126-py310-torch2.6", "8.7", "system aarch64-linux", 13, False),
        ("jp6-cu126-py310-torch2.8", "8.7", "system aarch64-linux", 13, False),
        ("jp6-cu129-py312-torch2.10", "8.7", "conda aarch64-linux", 13, False),
        ("jp6-cu129-py312-torch2.13", "8.7", "conda aarch64-linux", 14, False),
        ("jp7-cu130-py312-torch2.10", "8.7 11.0", "conda sbsa-linux", 13, False),
        ("jp7-cu130-py312-torch2.13", "8.7 11.0", "conda sbsa-linux", 14, False),
        ("spark-cu130-py312-torch2.10", "12.1", "conda sbsa-linux", 13, True),
        ("spark-cu130-py312-torch2.13", "12.1", "conda sbsa-linux", 14, True),
    ],
)
def test_the_flags_follow_from_the_board(render, target, archs, toolkit, gcc, nccl):
    recipe = render(target)
    flags, needs = recipe["build"]["script"]["env"], recipe["requirements"]
    origin, flavour = toolkit.split()
    always = {"USE_CUDA", "USE_CUDNN", "USE_DISTRIBUTED", "USE_GLOO", "USE_MPI"}
    assert {name for name, value in flags.items() if value == "1"} == {
        *always,
        "USE_PRIORITIZED_TEXT_FOR_LD",
        *(["USE_NCCL", "USE_SYSTEM_NCCL"] if nccl else []),
    }
    assert flags["USE_NCCL"] == str(int(nccl))
    assert (flags["TORCH_CUDA_ARCH_LIST"], flags["BLAS"]) == (archs, "OpenBLAS")
    assert flags["CUDA_TARGET"] == flavour
    assert flags["SYSTEM_CUDA"] == ("/usr/local/cuda" if origin == "system" else "none")
    assert ("cudnn" in needs["host"], "nccl" in needs["host"]) == (origin == "conda", nccl)
    assert bool(recipe["extra"]["system_files"]["cuDNN"]) == (origin == "system")
    assert {"openmpi", "llvm-openmp"} <= set(needs["host"])
    assert any(spec.startswith(f"gxx_linux-aarch64 {gcc}") for spec in needs["build"])


def test_a_machine_without_a_gpu_compiles_no_cuda(render):
    recipe = render(TARGET)
    flags = recipe["build"]["script"]["env"]
    assert {n for n, v in flags.items() if v == "1"} == {"USE_DISTRIBUTED", "USE_GLOO", "USE_MPI"}
    assert (flags["USE_CUDA"], flags["BLAS"]) == ("0", "MKL")
    assert not [spec for spec in recipe["requirements"]["host"] if "cuda" in spec]


def test_the_users_flags_are_in_the_record_and_the_fingerprint(shared_cache, tmp_path):
    def records(flags):
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"variant": {"pytorch_flags": flags}}))
        settings = Settings((TARGET,), "source", cache=shared_cache, channel=tmp_path)
        config = load_config([tmp_path / "mine.yaml"])
        resolution = resolve(settings, config, select_targets(settings, config))
        return {step.record.package: step.record for step in plan(resolution).steps}

    usual, mine = records("none"), records("USE_KINETO=0")
    assert mine["pytorch"].inputs.variant["pytorch_flags"] == "USE_KINETO=0"
    changed = {name for name in usual if usual[name].fingerprint != mine[name].fingerprint}
    assert changed == {"pytorch", "pytorch-mpi"}


def test_the_compile_is_never_chosen_unasked(forge):
    forge.use_real_recipes()
    assert "source" not in {target["provider"] for target in forge.json("targets", "*")}
    message = forge.error("build", "--target", "x86cpu-cu129-py312-torch2.6")
    assert "has no prebuilt PyTorch\n  Pass --torch-from source." in message


def test_a_cross_compile_of_pytorch_is_refused(forge):
    forge.recipe("app", extra={"cross_builds": False})
    message = forge.error("build", "--target", "armcpu-cu129-py312-torch2.13")
    assert "app 1.0 cannot be cross-built" in message


def configure(folder, found="", flags="none", **asked):
    """Configure a project that, like PyTorch, ends with variables that tell what it found."""
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(Torch NONE)\n"
        "set(USE_C10D_MPI ON)\nset(USE_BLAS 1)\nset(USE_LAPACK 1)\n"
        'set(MPI_CXX_LIBRARIES "$ENV{PREFIX}/lib/libmpi.so")\n'
        'set(CMAKE_CUDA_FLAGS "-gencode arch=compute_87,code=sm_87")\n'
        f'{found}\nfile(WRITE seen.txt "${{MINE}}|$ENV{{MINE}}")\n'
    )
    env = {"PATH": os.environ["PATH"], "PREFIX": "/ours", "SP_DIR": "/ours/site", "USE_MPI": "1"}
    command = [sys.executable, RECIPE / "with_flags.py", "cmake", "-S", ".", "-B", "build"]
    env |= {"OWN_FLAGS": flags, **asked}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


GPU = {"USE_CUDA": "1", "USE_CUDNN": "1", "TORCH_CUDA_ARCH_LIST": "8.7"}


@pytest.mark.parametrize(
    ("found", "flags", "cause"),
    [
        ("set(USE_MPI OFF)", "none", "found no usable Open MPI"),
        ("set(MPI_CXX_LIBRARIES /usr/lib/libmpi.so)", "none", "took /usr/lib/libmpi.so"),
        ("set(USE_CUDA OFF)", "none", "switched off USE_CUDA,"),
        ("set(USE_CUDNN OFF)", "none", "switched off USE_CUDNN,"),
        ("set(USE_MAGMA OFF)", "USE_MAGMA=on", "switched off USE_MAGMA,"),
        ("", "TORCH_CUDA_ARCH_LIST='8.7;11.0+PTX'", "left out the code for GPU 11.0"),
        ("set(BLAS MKL)", "none", "did not find MKL"),
        ("", "USE_CUDA", "'USE_CUDA' in pytorch_flags is neither"),
        ("", "A='b", "quote that is not closed"),
    ],
)
def test_configure_stops_with_the_cause(tmp_path, found, flags, cause):
    done = configure(tmp_path, found, flags, **GPU)
    (error,) = (line for line in done.stderr.splitlines() if line.startswith("error: "))
    assert (done.returncode, cause in error) == (1, True), error


def test_a_part_that_the_user_gives_up_may_be_missing(tmp_path):
    done = configure(tmp_path, "set(USE_CUDNN OFF)", "USE_CUDNN=0", **GPU)
    assert done.returncode == 0, done.stderr
    assert "configure kept all that was asked for" in done.stdout


def test_the_users_values_stay_text(tmp_path):
    value = r'a "b" ${HOME} $(id) \n;c'
    done = configure(tmp_path, flags=f"-DMINE='{value}'\nMINE='{value}'")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "seen.txt").read_text() == f"{value}|{value}"


def test_a_switch_that_is_off_reads_as_off_from_the_cache(tmp_path):
    """PyTorch's setup.py converts only BOOL entries, and acts on them after the whole compile."""
    assert configure(tmp_path, flags="-DMINE=text", USE_CUDA="0").returncode == 0
    cache = (tmp_path / "build/CMakeCache.txt").read_text().splitlines()
    assert {"USE_CUDA:BOOL=0", "MINE:STRING=text"} <= set(cache)
