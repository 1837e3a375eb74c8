"""Detection, on the files that each kind of machine has."""

import pytest

from mpiforge.config.variants import load_config
from mpiforge.machine import detection

MACHINES = load_config().machines
JP6, JP7 = "jp6-cu129-py312-torch2.10", "jp7-cu130-py312-torch2.13"
JP72 = "jp7-cu132-py312-torch2.13"
SPARK = "spark-cu130-py312-torch2.13"


def l4t(major, revision):
    return {"etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 1\n"}


def soc(number):
    return {"proc/device-tree/compatible": f"acme,carrier\0nvidia,tegra{number}\0"}


def toolkit(version):
    return {"usr/local/cuda/version.json": f'{{"cuda": {{"version": "{version}"}}}}'}


def driver(version):
    line = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  today\nGCC version: 12.2\n"
    return {"proc/driver/nvidia/version": line}


def dpkg(status):
    core = f"Package: nvidia-l4t-core\nStatus: {status}\nVersion: 36.4.7-1\n"
    return {"var/lib/dpkg/status": f"Package: bash\nVersion: 5.1\n\n{core}"}


ARM = {
    "orin": (
        l4t(36, "4.0") | soc(234) | toolkit("12.6.68"),
        {"family": "jetson", "l4t": "36.4.0", "jetpack": "6.1", "gpu_arch": "8.7"}
        | {"cuda_toolkit": "12.6", "container": False, "target": JP6},
    ),
    "thor": (l4t(38, "4.0") | soc(264), {"jetpack": "7.1", "gpu_arch": "11.0", "target": JP7}),
    "orin-on-jetpack-7": (l4t(39, "2.1") | soc(234), {"gpu_arch": "8.7", "target": JP72}),
    "release-from-dpkg": (dpkg("install ok installed"), {"jetpack": "6.2.1", "target": JP6}),
    "removed-from-dpkg": (dpkg("deinstall ok config-files"), {"l4t": None}),
    "container-hides-the-soc": (
        l4t(36, "4.4") | {".dockerenv": ""} | toolkit("12.8.0"),
        {"container": True, "gpu_arch": "8.7", "cuda_toolkit": "12.8", "target": JP6},
    ),
    "l4t-39-hides-the-soc": (l4t(39, "2.0"), {"gpu_arch": None, "target": JP72}),
    "spark-by-family": (
        {"sys/class/dmi/id/product_name": "30KL\n", "sys/class/dmi/id/product_family": "DGX Spark"},
        {"family": "spark", "gpu_arch": "12.1", "l4t": None, "target": SPARK},
    ),
    "spark-by-pci": (
        {"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/device": "0x2e12\n"},
        {"family": "spark", "target": SPARK},
    ),
    "jetpack-5.1": (l4t(35, "2.1") | soc(194), {"jetpack": "5.1"}),
    "jetpack-7.0-update": (l4t(38, "2.1") | soc(264), {"jetpack": "7.0", "target": JP7}),
    "arm-server": (
        driver("580.1") | {"etc/dgx-release": 'DGX_SERIAL_NUMBER="S3R1AL"'},
        {"family": "other", "gpu": True, "target": "armgpu-cu129-py312-torch2.13"},
    ),
    "plain-arm": ({}, {"family": "other", "target": "armcpu-cu129-py312-torch2.13"}),
    "broken-toolkit-file": ({"usr/local/cuda/version.json": "[{"}, {"cuda_toolkit": None}),
    "toolkit-by-header": (
        {"usr/local/cuda/include/cuda.h": "#define CUDA_VERSION 13020\n"},
        {"cuda_toolkit": "13.2"},
    ),
}


def detect(root, files, machine):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return detection.detect(MACHINES, root, machine)


@pytest.mark.parametrize(("files", "expected"), ARM.values(), ids=ARM)
def test_an_arm_machine_is_described(tmp_path, files, expected):
    found = detect(tmp_path, files, "aarch64")
    assert {name: getattr(found, name) for name in expected} == expected
    assert "S3R1AL" not in repr(found)


@pytest.mark.parametrize(
    ("files", "system"),
    [
        (toolkit("12.4.1"), "x86cpu"),
        (driver("550.54.15"), "x86gpu"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, "x86gpu"),
    ],
)
def test_an_x86_machine_has_a_gpu_only_with_a_driver(tmp_path, files, system):
    assert detect(tmp_path, files, "AMD64").target == f"{system}-cu129-py312-torch2.13"


def test_an_unknown_patch_release_takes_its_series_target_and_says_so(tmp_path):
    found = detect(tmp_path, l4t(36, "5.9") | soc(234), "arm64")
    assert (found.target, found.jetpack) == (JP6, None)
    assert "36.5.9 is not a listed release" in found.reason


@pytest.mark.parametrize(
    ("files", "machine", "words"),
    [
        (l4t(32, "7.4") | soc(186), "aarch64", "JetPack 4 and earlier are not supported"),
        (l4t(35, "6.0") | soc(194), "aarch64", "--source pytorch=FILE.whl"),
        (l4t(41, "1.0"), "aarch64", "--target"),
        (soc(234), "aarch64", "--target jp6"),
        (driver("540.4.0") | {".dockerenv": ""}, "aarch64", "--target jp6"),
        (driver("470.82.01"), "aarch64", "driver 525"),
        ({".dockerenv": ""} | toolkit("12.6.1"), "aarch64", "--runtime nvidia"),
        (driver("470.82.01"), "x86_64", "driver 525"),
        ({}, "riscv64", "No target"),
    ],
)
def test_what_is_unsupported_or_ambiguous_gets_a_reason_and_no_guess(
    tmp_path, files, machine, words
):
    found = detect(tmp_path, files, machine)
    assert found.target is None
    assert words in found.reason
    assert "treated like" not in found.reason


def test_detect_prints_json_and_a_users_choice_comes_first(forge):
    forge.variants(choose=[{"match": {"family": "other"}, "target": JP7, "reason": "Ours."}])
    found = forge.json("detect", "--root", forge.recipes, "--machine", "aarch64")
    assert (found["target"], found["reason"], found["l4t"]) == (JP7, "Ours.", None)
