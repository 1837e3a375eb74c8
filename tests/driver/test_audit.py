"""Each finding, on files from real compilers."""

import platform
import random
import subprocess
import zipfile
from contextlib import suppress

import pytest
from forge import TARGET

from mpiforge.audit.elf import read_binary
from mpiforge.audit.run import audit
from mpiforge.config.variants import load_config
from mpiforge.machine.selection import select_target
from mpiforge.settings import Settings

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for x86")
JP6 = "jp6-cu129-py312-torch2.13"
SPARK, THOR = "spark-cu130-py312-torch2.13", "jp7-cu130-py312-torch2.10"
ORIN_AND_THOR = "jp7-cu130-py312-torch2.13"


def library(folder, name, *flags, code="int one(void) { return 1; }", compiler="gcc"):
    language = {"gcc": "c", "g++": "c++"}[compiler]
    command = [compiler, "-shared", "-fPIC", "-o", name, "-x", language, "-", "-x", "none", *flags]
    subprocess.run(command, input=code, text=True, cwd=folder, check=True)
    # conda's compilers add their own folder.
    if not any("rpath" in flag for flag in flags):
        subprocess.run(["patchelf", "--remove-rpath", name], cwd=folder, check=True)
    return folder / name


def wheel(*files, requires=()):
    path = files[0].with_name("thing-1-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as archive:
        lines = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
        archive.writestr("thing-1.dist-info/METADATA", f"Name: thing\n{lines}")
        for file in files:
            archive.write(file, f"thing/{file.name}")
    return path


@pytest.fixture
def check(forge):
    def run(package, target=TARGET, **variant):
        forge.variants(rules=[{"match": {"system": "*"}, "variant": variant}])
        config = load_config([forge.root / "mine.yaml"])
        chosen = select_target(Settings((target,)), config)
        findings = audit(package, chosen, config, [], forge.root)
        return [(finding.check, finding.problem) for finding in findings]

    return run


def kinds(findings):
    return [kind for kind, _ in findings]


def test_the_wrong_cpu_is_found(tmp_path, check):
    package = wheel(library(tmp_path, "liba.so"))
    assert check(package) == []
    assert check(package, JP6) == [("architecture", "it is for x86_64, and the target is aarch64")]


def test_a_newer_glibc_symbol_is_found(tmp_path, check):
    code = "#include <sys/random.h>\nlong f(void* p) { return getrandom(p, 1, 0); }"
    package = wheel(library(tmp_path, "liba.so", code=code))
    assert check(package, glibc="2.25") == []
    assert check(package, glibc="2.17") == [
        ("glibc", "it needs GLIBC_2.25, and the target has 2.17")
    ]


def test_a_newer_libstdcxx_symbol_is_found_unless_the_package_brings_it(tmp_path, check):
    code = "#include <filesystem>\nauto f() { return std::filesystem::current_path(); }"
    compiled = library(tmp_path, "liba.so", code=code, compiler="g++")
    needs = [v for v in read_binary(compiled).versions_needed if v.startswith("GLIBCXX")]
    assert "GLIBCXX_3.4.26" in needs
    assert kinds(check(wheel(compiled))) == ["libstdc++"]
    assert check(wheel(compiled), glibcxx="3.4.33") == []

    (tmp_path / "versions").write_text("".join(f"{version} {{ }};" for version in needs))
    brought = library(tmp_path, "libstdc++.so.6", "-Wl,--version-script=versions")
    assert check(wheel(compiled, brought)) == []


def test_a_needed_library_must_be_shipped_or_declared(tmp_path, check):
    needed = library(tmp_path, "libcudss.so.0", "-Wl,-soname,libcudss.so.0")
    user = library(tmp_path, "liba.so", "-Wl,--no-as-needed", str(needed))
    ((kind, problem),) = check(wheel(user))
    assert (kind, problem.split(",")[0]) == ("missing-library", "it needs libcudss.so.0")
    assert check(wheel(user, needed)) == []
    assert check(wheel(user, requires=["nvidia_cudss_cu12>=0.6"])) == []
    for_arm_only = 'nvidia-cudss-cu12; platform_machine == "aarch64"'
    assert kinds(check(wheel(user, requires=[for_arm_only]))) == ["missing-library"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [("$ORIGIN/../lib:/usr/local/cuda/lib64", []), ("$ORIGIN:/home/me/build", ["rpath"])],
)
@pytest.mark.parametrize("tag", ["--enable-new-dtags", "--disable-new-dtags"])
def test_a_build_path_in_rpath_is_found(tmp_path, check, path, expected, tag):
    compiled = library(tmp_path, "liba.so")
    force = ["--force-rpath"] if "disable" in tag else []
    subprocess.run(["patchelf", *force, "--set-rpath", path, compiled], check=True)
    assert kinds(check(wheel(compiled))) == expected


def test_a_driver_stub_is_found_under_any_name(tmp_path, check):
    stub = library(tmp_path, "libcuda-1a2b.so", "-Wl,-soname,libcuda.so.1")
    assert kinds(check(wheel(stub))) == ["driver-stub"]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "k.cu").write_text("__global__ void k(float* x) { *x = 1; }")

    def compile_for(codes):
        path = folder / f"{'-'.join(codes)}.o"
        if not path.exists():
            flags = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in codes]
            subprocess.run(["nvcc", "-c", "k.cu", "-o", path, *flags], cwd=folder, check=True)
            # Only the GPU code is under test, so the host code is relabelled as Arm's.
            data = bytearray(path.read_bytes())
            data[18:20] = (183).to_bytes(2, "little")
            path.write_bytes(data)
        return path

    return compile_for


@pytest.mark.parametrize(
    ("codes", "runs_on", "fails_on"),
    [
        (["sm_120"], [SPARK], [THOR, JP6]),
        (["sm_120a"], [], [SPARK]),
        (["sm_120f"], [SPARK], [THOR]),
        (["sm_80"], [], [JP6, ORIN_AND_THOR]),
        (["sm_80", "sm_110"], [ORIN_AND_THOR, THOR], [JP6, SPARK]),
        (["sm_87"], [JP6], [THOR]),
        # CUDA 13's PTX needs a CUDA 13 driver.
        (["compute_80"], [SPARK, ORIN_AND_THOR], [JP6]),
        (["compute_120"], [SPARK], [THOR]),
    ],
    ids=lambda value: "+".join(name.split("-")[0] for name in value),
)
def test_gpu_code_must_run_on_the_targets_gpus(check, kernel, codes, runs_on, fails_on):
    package = wheel(kernel(codes))
    for target in runs_on:
        assert check(package, target) == []
    for target in fails_on:
        ((kind, problem),) = check(package, target)
        assert kind == "gpu-code"
        assert all(code in problem for code in codes)


def test_a_mangled_binary_is_read_or_called_damaged(tmp_path, kernel, check):
    chance = random.Random(1)
    path = tmp_path / "mangled.so"
    for original in (kernel(["sm_87"]).read_bytes(), library(tmp_path, "liba.so").read_bytes()):
        for _ in range(150):
            data = bytearray(original)
            for _ in range(20):
                data[chance.randrange(4, len(data))] = chance.choice([0, 1, 127, 255])
            path.write_bytes(data)
            with suppress(ValueError):
                assert read_binary(path).machine
        path.write_bytes(original[: len(original) // 2])
        assert kinds(check(wheel(path))) == ["damaged"]


def test_a_cut_or_foreign_file_gets_one_message(forge):
    forge.recipe("app")
    whole = (forge.channel / "linux-64" / forge.json("build")[0]["file"]).read_bytes()
    a_wheel = wheel(library(forge.root, "liba.so")).read_bytes()
    files = {"cut.conda": whole[:900], "cut.whl": a_wheel[:900], "empty.tar.bz2": b""}
    for name, data in (files | {"wheel.conda": a_wheel, "conda.whl": whole}).items():
        (forge.root / name).write_bytes(data)
        assert f"{name} is cut short, or is not" in forge.error("audit", name)
    assert "not a wheel or a conda package" in forge.error("audit", "liba.so")


def test_the_audit_keeps_a_package_out_until_it_declares_what_it_needs(forge):
    needed = library(forge.root, "libneeded.so", "-Wl,-soname,libneeded.so")
    user = library(forge.root, "libuser.so", "-Wl,--no-as-needed", str(needed))
    forge.recipe("needed", script=f"install -D {needed} $PREFIX/lib/libneeded.so")
    script = f"install -D {user} $PREFIX/lib/libuser.so"
    forge.recipe("user", script=script, requirements={"host": ["needed"]})
    assert "lib/libuser.so: it needs libneeded.so" in forge.error("build", status=1)
    assert forge.names() == ["needed"]

    forge.recipe("user", script=script, needs=["needed"])
    package = forge.channel / "linux-64" / forge.json("build")[1]["file"]
    assert forge.json("audit") == []
    (finding,) = forge.json("audit", package, "--target", JP6, status=1)
    assert (finding["file"], finding["check"]) == ("lib/libuser.so", "architecture")


def test_the_audit_installs_the_runtime_that_the_package_is_constrained_to(forge):
    """Beside a CUDA 13 driver, only UCX's constraint keeps the solver from CUDA 13's runtime."""
    for major in (12, 13):
        name = f"libcudart.so.{major}"
        runtime = library(forge.root, name, f"-Wl,-soname,{name}")
        package = {"name": "runtime", "version": str(major)}
        forge.recipe("runtime", package=package, script=f"install -D {runtime} $PREFIX/lib/{name}")
        forge.vendor_releases("runtime")
    user = library(forge.root, "libuser.so", "-Wl,--no-as-needed", "libcudart.so.12")
    script = f"install -D {user} $PREFIX/lib/libuser.so"
    forge.recipe("user", script=script, requirements={"run": ["runtime"]})
    assert "it needs libcudart.so.12" in forge.error("build", status=1)
    requirements = {"run": ["runtime"], "run_constraints": ["runtime >=12,<13"]}
    forge.recipe("user", script=script, requirements=requirements)
    forge.run("build")
    assert forge.names() == ["user"]
