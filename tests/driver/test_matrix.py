"""The built-in matrix and recipes, rendered by the real builder."""

import json
import subprocess
import sys
import zipfile

import pytest
from forge import REPOSITORY, TARGET

from mpiforge.base import conda, tools
from mpiforge.config.variants import load_config
from mpiforge.errors import InputError
from mpiforge.machine import toolkit
from mpiforge.machine.detection import virtual_packages_for
from mpiforge.machine.selection import select_targets
from mpiforge.planning.packages import locked_specs
from mpiforge.planning.plan import plan
from mpiforge.planning.resolve import resolve
from mpiforge.settings import Settings

STACK = ["ucx", "openmpi", "pytorch-mpi"]


@pytest.fixture(scope="module")
def steps(shared_cache, tmp_path_factory):
    settings = Settings(cache=shared_cache, channel=tmp_path_factory.mktemp("empty"))
    config = load_config()
    by_target = {}
    for step in plan(resolve(settings, config, select_targets(settings, config, ["*"]))).steps:
        by_target.setdefault(step.package.target.id, {})[step.record.package] = step
    return by_target


def test_every_target_renders_the_stack_in_order(steps):
    assert {target.split("-")[0] for target in steps} == {
        *("jp5", "jp6", "jp7", "spark", "x86gpu", "x86cpu", "armgpu", "armcpu")
    }
    assert {"jp6-cu126-py310-torch2.8", "spark-cu130-py312-torch2.13"} <= steps.keys()
    for packages in steps.values():
        backend = packages["pytorch-mpi"]
        target = backend.package.target
        assert [name for name in packages if name in STACK] == STACK
        assert ("pytorch" in backend.record.built_against) == (target.provider == "wheel")
        assert backend.record.version.startswith(f"{target.torch}.")


def test_python_and_pytorch_versions_share_ucx_and_open_mpi(steps):
    on_x86 = [packages for target, packages in steps.items() if target.startswith("x86cpu")]
    assert len({packages["openmpi"].record.stem for packages in on_x86}) == 1
    assert len({packages["pytorch-mpi"].record.stem for packages in on_x86}) == len(on_x86)


def test_the_container_target_takes_the_systems_toolkit_and_the_users_wheel(steps):
    container = steps["jp6-cu128-py312-torch2.8"]
    assert container["ucx"].record.inputs.variant["toolkit"] == "system"
    assert "cuda-cudart-dev" not in container["ucx"].package.recipe.requirements
    assert "No address is pinned" in container["pytorch"].reason


@pytest.mark.parametrize(
    "target",
    [
        TARGET,
        *(f"x86cpu-cu129-py{python}-torch2.10" for python in (310, 311, 312, 313)),
        "x86cpu-cu129-py311-torch2.13",
        "x86cpu-cu129-py313-torch2.14",
        "x86gpu-cu129-py313-torch2.10",
    ],
)
def test_the_pytorch_that_a_target_asks_for_solves(steps, target):
    package = steps[target]["pytorch-mpi"].package
    specs = [
        *locked_specs(package.target, package.recipe).values(),
        f"python {package.target.python}.*",
    ]
    solved = conda.solve(specs, ["conda-forge"], "linux-64", virtual_packages_for(package.target))
    (pytorch,) = (record for record in solved if record.name.normalized == "pytorch")
    assert str(pytorch.version) == steps[target]["pytorch-mpi"].record.version


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plan", "--target", "jp5-cu129-py312-torch2.13"], "need glibc 2.34"),
        (["plan", "--torch-from", "wheel"], "Pass --torch-from conda-forge"),
        (["plan", "--source", "pytorch=mine.yaml", "--source-version", "pytorch=1"], "has no use"),
        (["fetch", "--target", "jp6-cu128-py312-torch2.8"], "--source pytorch=FILE"),
        (["build", "--cuda-home", "vendor"], "has no include/cuda.h"),
        (["build", "--cuda-home", "old"], "holds CUDA 11.4"),
    ],
)
def test_what_cannot_work_is_refused_before_any_download(forge, arguments, words):
    forge.use_real_recipes()
    (forge.root / "old/include").mkdir(parents=True)
    (forge.root / "old/include/cuda.h").write_text("#define CUDA_VERSION 11040\n")
    assert words in forge.error(*arguments)
    assert not (forge.root / "cache/sources").exists()


def test_the_table_of_targets_in_the_docs_is_current():
    script = REPOSITORY / "docs/update_targets.py"
    assert subprocess.run([sys.executable, script, "--check"]).returncode == 0


def tiny_torch(folder, version, tag):
    path = folder / f"torch-{version}-{tag}.whl"
    info = f"torch-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("torch/__init__.py", f"__version__ = '{version}'")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
        wheel.writestr(
            f"{info}/METADATA",
            f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            + ("Requires-Dist: nvidia-nccl-cu12\n" if version == "2.9.1" else ""),
        )
        wheel.writestr(f"{info}/RECORD", "torch/__init__.py,,\n")
    return path


@pytest.mark.parametrize(
    ("version", "tag", "words"),
    [
        ("2.9.1", "cp312-cp312-linux_x86_64", None),
        ("2.9.1", "cp310-cp310-linux_x86_64", "the target needs cp312 on x86_64"),
        ("2.9.1", "cp312-cp312-linux_aarch64", "the target needs cp312 on x86_64"),
        ("2.8.0", "cp312-cp312-linux_x86_64", "holds PyTorch 2.8.0"),
    ],
)
def test_a_wheel_is_repacked_only_if_it_fits_and_pip_leaves_it_alone(tmp_path, version, tag, words):
    tiny_torch(tmp_path, version, tag)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    site = tmp_path / "env/lib/python3.12/site-packages"
    env = {"SP_DIR": site, "MACHINE": "x86_64", "TORCH_SERIES": "2.9", "CPU_COUNT": "1"}
    command = [sys.executable, REPOSITORY / "recipes/pytorch/repack.py"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    if words:
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
        return
    assert done.returncode == 0, done.stderr
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env", "install", "--no-index"]
    assert subprocess.run([*pip, "torch==2.9.1"]).returncode == 0
    assert subprocess.run([*pip, tiny_torch(tmp_path, "2.10.0", tag)]).returncode != 0
    assert "2.9.1" in (site / "torch/__init__.py").read_text()


def test_the_example_variant_file_is_what_render_writes(forge):
    forge.use_real_recipes()
    rendered = forge.run("render", "--sources", "upstream", "--output", "-").stdout
    assert rendered == (REPOSITORY / "examples/variant.yaml").read_text()


def constraints_of(forge, package, target):
    forge.run("render", "--target", target, "--sources", "upstream", "--output", "variant.yaml")
    builder = tools.provision("rattler-build", forge.root / "cache")
    command = [builder, "build", "--render-only", "--variant-config", forge.root / "variant.yaml"]
    command += ["--recipe", REPOSITORY / "recipes" / package, "--output-dir", forge.root]
    [output] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return output["recipe"]["requirements"]["run_constraints"]


def test_a_cuda_13_target_installs_the_release_that_it_was_built_with(forge):
    forge.use_real_recipes()

    def series_of_nvrtc(constraints):
        specs = ["cuda-nvrtc 13.*"]
        solved = conda.solve(specs, ["conda-forge"], "linux-64", {}, constraints=constraints)
        return next(str(r.version)[:4] for r in solved if r.name.normalized == "cuda-nvrtc")

    assert series_of_nvrtc([]) != "13.0"
    assert series_of_nvrtc(constraints_of(forge, "ucx", "x86gpu-cu130-py312-torch2.13")) == "13.0"


def test_jetpack_7_2s_toolkit_has_targets(steps, tmp_path):
    headers = tmp_path / "targets/sbsa-linux/include"
    headers.mkdir(parents=True)
    (headers / "cuda.h").write_text("#define CUDA_VERSION 13020\n")

    def check(target):
        package = steps[target]["ucx"].package
        assert package.recipe.variant["toolkit"] == "system"
        toolkit.check({**package.recipe.variant, "cuda_home": str(tmp_path)}, package.target)

    with pytest.raises(InputError, match=r"holds CUDA 13\.2"):
        check("jp7-cu130-py312-torch2.9")
    for series in ("2.12", "2.16"):
        check(f"jp7-cu132-py312-torch{series}")


@pytest.mark.parametrize(("version", "is_patched"), [("5.0.8", True), ("5.0.11", False)])
def test_open_mpi_is_patched_for_arm_until_upstream_is(shared_cache, tmp_path, version, is_patched):
    chosen = {"sources": "upstream", "source_versions": {"openmpi": version}}
    settings, config = Settings(cache=shared_cache, channel=tmp_path, **chosen), load_config()
    targets = select_targets(settings, config, ["jp6-cu129-py312-torch2.10"])
    [source] = resolve(settings, config, targets, ["openmpi"]).packages[-1].recipe.sources
    assert ("patches/order-atomics.patch" in source["patches"]) == is_patched
