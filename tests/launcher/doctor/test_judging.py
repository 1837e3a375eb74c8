"""The doctor's findings, also for hardware that the test hosts lack."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from pytorch_mpi.doctor import mpi_libraries, node_checks, probe, trial_jobs
from pytorch_mpi.findings import Report
from pytorch_mpi.mpirun import Mpirun


def test_a_plug_ins_library_is_missed_only_with_its_hardware(tmp_path):
    (tmp_path / "ucx").mkdir()
    link = ["gcc", "-shared", "-Wl,--no-as-needed", "-xc", "/dev/null", f"-L{tmp_path}", "-o"]
    for plugin, need in {"uct_ib": "card", "uct_cuda": "driver", "uct_cma": "always"}.items():
        subprocess.run([*link, tmp_path / f"lib{need}.so"], check=True)
        subprocess.run([*link, tmp_path / f"ucx/lib{plugin}.so.0", f"-l{need}"], check=True)
    for has_gpu, has_rdma, more in (0, 0, []), (1, 0, ["libdriver.so"]), (0, 1, ["libcard.so"]):
        missing = mpi_libraries.find_missing(tmp_path, has_gpu=has_gpu, has_rdma=has_rdma)
        assert missing == ["libalways.so", *more]


def test_a_system_library_that_is_too_old_for_a_plug_in_is_named(tmp_path, monkeypatch):
    def link(output, code, *flags):
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", output, *flags]
        subprocess.run(command, input=code, text=True, cwd=tmp_path, check=True)

    def install_verbs(version):
        (tmp_path / "versions").write_text(f"IBVERBS_{version} {{ global: *; }};")
        flags = ("-Wl,-soname,libibverbs.so.1", "-Wl,--version-script=versions")
        link("libibverbs.so.1", "void ibv(void) {}", *flags)

    (tmp_path / "ucx").mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    install_verbs("1.16")
    link(
        "ucx/libuct_ib.so.0", "void ibv(void); void f(void) { ibv(); }", "-L.", "-l:libibverbs.so.1"
    )
    assert mpi_libraries.find_missing(tmp_path, has_gpu=False, has_rdma=True) == []
    install_verbs("1.14")
    missing = mpi_libraries.find_missing(tmp_path, has_gpu=False, has_rdma=True)
    assert missing == ["a newer libibverbs.so.1 (IBVERBS_1.16)"]


LOADED = {"torch": "2.13", "cuda": "12.9", "mpirun": "/env/bin/mpirun", "has_gpu_driver": True}
LOADED |= {
    "mpi": {"/env/lib/libmpi.so.40": "Open MPI"},
    "ucx": {},
    "missing": [],
    "hides_gpus": False,
    "machine": "aarch64",
    "closed_devices": {},
}


@pytest.mark.parametrize(
    ("facts", "severity", "cause"),
    [
        (
            {"gpu": "Orin (sm_87)", "failed_step": "gpu", "error": "no kernel image is available"},
            "fault",
            "GPU code does not run on Orin (sm_87) (no kernel image",
        ),
        ({"ready": True, "cuda": None}, "warning", "has a GPU, but PyTorch was built without CUDA"),
        ({"ready": True}, "fault", "has a GPU, but PyTorch cannot start CUDA"),
    ],
)
def test_the_doctor_explains_what_a_rank_says_of_its_gpu(facts, severity, cause):
    report = Report()
    trial_jobs.judge(
        report, "desk", trial_jobs.Trial([("orin", LOADED | facts)], "it failed"), "tcp"
    )
    assert (report.findings[0].host, report.findings[0].severity) == ("orin", severity)
    assert cause in report.findings[0].cause


def test_gpus_that_the_user_has_hidden_are_no_finding():
    facts = {"ready": True, "hides_gpus": True, "all_reduce": 1e9, "bytes": 1, "device": "cpu"}
    report = Report()
    trial_jobs.judge(report, "desk", trial_jobs.Trial([("orin", LOADED | facts)], None), "tcp")
    assert report.findings == []


@pytest.mark.parametrize(
    ("rate", "failure", "is_chosen", "verdict"),
    [
        (2e9, None, False, "works: broadcast at 2,000 MB/s, against 1,000 MB/s staged, so set"),
        (9e8, None, False, "so keep the default"),
        (None, "Segmentation fault", False, "does not work, and the default does not need it"),
        (None, "Segmentation fault", True, "CUDA-aware transfers fail (Segmentation fault)"),
    ],
)
def test_cuda_aware_mpi_is_a_fault_only_where_it_was_chosen(rate, failure, is_chosen, verdict):
    report = Report()
    staged = trial_jobs.Trial([("a", {"broadcast": 1e9})], None)
    direct = trial_jobs.Trial([("a", {"broadcast": rate})], failure)
    trial_jobs.judge_direct(report, "a", staged, direct, is_chosen)
    assert verdict in (report.findings[0].cause if is_chosen else report.observations[0].result)
    assert len(report.findings) == is_chosen


@pytest.mark.parametrize(
    ("version", "cpu", "is_named"),
    [
        ("Open MPI v4.1.6", "aarch64", True),
        ("Open MPI v5.0.10", "aarch64", True),
        ("Open MPI v5.0.8 (ordered atomics)", "aarch64", False),
        ("Open MPI v5.0.11", "aarch64", False),
        ("Open MPI v6.0.0", "aarch64", False),
        ("Open MPI v4.1.6", "x86_64", False),
        ("MPICH Version: 4.2.0", "aarch64", False),
    ],
)
def test_an_mpi_that_can_hang_on_arm_is_named(version, cpu, is_named):
    facts = LOADED | {"mpi": {"/env/lib/libmpi.so.40": version}, "machine": cpu}
    findings = trial_jobs.judge_ranks(Report(), [("orin", facts)])
    assert [(each.severity, version in each.cause) for each in findings] == (
        [("warning", True)] * is_named
    )


def test_the_doctor_names_the_device_files_that_are_closed(tmp_path, monkeypatch):
    (tmp_path / "dev/dri").mkdir(parents=True)
    for name in ("nvmap", "dri/renderD128"):
        (tmp_path / "dev" / name).touch()
        os.chown(tmp_path / "dev" / name, -1, group := os.getgid() or 104)
    monkeypatch.setattr(os, "access", lambda path, _: path.name == "nvmap")
    facts = LOADED | {"ready": True, "closed_devices": probe.find_closed_devices(tmp_path)}
    [finding] = trial_jobs.judge_ranks(Report(), [("orin", facts)])
    assert finding.cause == f"this user may not open {tmp_path}/dev/dri/renderD128"
    assert f"usermod -aG {group} " in finding.remedy


@pytest.mark.parametrize(("cpu", "is_named"), [("aarch64", True), ("x86_64", False)])
def test_an_images_own_mpirun_is_a_warning_with_its_hazard(tmp_path, monkeypatch, cpu, is_named):
    theirs = tmp_path / "mpirun"
    theirs.write_text("#!/bin/sh\necho 'mpirun (Open MPI) 4.1.7rc1'\n")
    theirs.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("platform.machine", lambda: cpu)
    report = Report()
    node_checks.check_mpirun(report, SimpleNamespace(name="spark"), Mpirun("/bin/sh", "5.0.11"))
    [finding] = report.findings
    assert (finding.severity, "/bin/sh by its full path" in finding.remedy) == ("warning", True)
    assert ("Open MPI v4.1.7rc1 can hang" in finding.cause) == is_named
