"""The launcher's and the doctor's decisions, also for hardware that the test hosts lack."""

import ipaddress
import os
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.doctor import mpi_libraries, node_checks, probe, trial_jobs
from pytorch_mpi.errors import InputError
from pytorch_mpi.findings import Report, sanitize
from pytorch_mpi.hosts import hostfile
from pytorch_mpi.launch import cores, file_checks, machine, network, placement, preparation
from pytorch_mpi.launch.interfaces import Interface
from pytorch_mpi.launch.mpirun import Mpirun


@pytest.mark.parametrize(
    ("text", "gpus", "ranks", "expected"),
    [
        ("a\nb", [0, 0], None, [1, 1]),
        ("a\nb", [4, 1], None, [4, 1]),
        ("a:2\nb:3", [8, 8], None, [2, 3]),
        ("a:2\nb:3", [0, 0], 3, [2, 1]),
        ("a:2\nb:3", [0, 0], 1, [1, 0]),
        ("a\nb\nc", [0, 0, 0], 7, [3, 2, 2]),
        ("a:1\nb", [0, 0], 4, [1, 3]),
        ("a slots=1 max_slots=2\nb:1\nc:0", [0, 0, 0], 6, [2, 4, 0]),
    ],
)
def test_ranks_fill_the_slots_and_then_spread(text, gpus, ranks, expected):
    assert placement.place(hostfile.parse(text, "file"), gpus, ranks) == expected


@pytest.mark.parametrize(
    ("text", "message"), [("a max_slots=2", "max_slots allows 2"), ("a slots=0", "slots=0")]
)
def test_ranks_that_do_not_fit_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        placement.place(hostfile.parse(text, "file"), [0], 3)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 24), st.integers(1, 24))
def test_shares_of_cores_are_even_and_keep_hardware_threads_together(count, ranks):
    machine = [{core, core + count} for core in range(count)]
    shares = [cores.share(machine, rank, ranks) for rank in range(ranks)]
    if ranks > count:
        assert set(shares) == {(frozenset(range(2 * count)), 1)}
        return
    assert sorted(cpu for share in shares for cpu in share.cpus) == list(range(2 * count))
    assert {share.threads for share in shares} <= {count // ranks, -(-count // ranks)}
    assert all(len({cpu % count for cpu in share.cpus}) == share.threads for share in shares)


def test_only_a_mix_of_jetsons_and_other_hosts_is_told_to_replace_nccl():
    name = "PYTORCH_MPI_REPLACES"
    assert preparation.agree_on_nccl([True, False], {"X": "1"}) == {name: "nccl"}
    assert preparation.agree_on_nccl([True, False], {name: "none"}) == {}
    assert preparation.agree_on_nccl([False, False], {}) == {}


def test_a_containers_quota_limits_the_threads_and_binds_nothing():
    assert cores.share([{cpu} for cpu in range(16)], 1, 2, quota=4) == (set(range(16)), 2)


def board(*interfaces, ssh=()):
    def interface(name, address, facts):
        address = ipaddress.ip_interface(address)
        return Interface(name, str(address.ip), str(address.network), **facts)

    return SimpleNamespace(interfaces=[interface(*each) for each in interfaces], ssh_addresses=ssh)


def names(networks):
    return [[interface.name for interface in each] for each in networks]


def test_roce_comes_before_fast_before_slow_before_wireless():
    def spark(number):
        return board(
            ("wifi", f"10.0.0.{number}/24", {"is_wireless": True}),
            ("docker0", f"172.17.0.{number}/16", {"speed": 10_000}),
            ("usb0", "192.168.55.1/24", {"speed": 10_000}),
            ("slow", f"10.1.0.{number}/24", {"speed": 1000}),
            ("fast", f"10.2.0.{number}/24", {"speed": 400_000}),
            ("roce", f"10.3.0.{number}/24", {"speed": 200_000, "roce_port": "mlx5_0:1"}),
            ssh=["10.0.0.1", "10.0.0.2"],
        )

    sparks = [spark(1), spark(2)]
    assert names(network.candidates(sparks)) == [[n, n] for n in ("roce", "fast", "slow", "wifi")]
    assert names(network.candidates(sparks, "wifi")) == [["wifi", "wifi"]]
    assert names(network.candidates(sparks, "10.1.0.7/16")) == [["slow", "slow"]]
    assert network.candidates(sparks, "usb0") == []


def test_the_cable_beats_wifi_in_the_same_subnet():
    def at_home(number):
        wifi = ("wlan0", f"192.168.1.{number}/24", {"is_wireless": True})
        return board(wifi, ("eth0", f"192.168.1.{number + 10}/24", {"speed": 1000}))

    assert names(network.candidates([at_home(1), at_home(2)]))[0] == ["eth0", "eth0"]


def test_a_jetson_has_one_gpu_whatever_its_devices(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "dev").mkdir()
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / "dev" / name).touch()
    assert machine.count_gpus(tmp_path) == 2
    (tmp_path / "dev/nvmap").touch()
    assert machine.count_gpus(tmp_path) == 1


def test_the_advice_to_copy_keeps_a_path_whole_and_leaves_keys_alone():
    [host] = hostfile.parse("me@node2 port=2222", "hosts")
    words = shlex.split(file_checks.copy_command(Path("/home/me/my $work/../a b.py"), host))
    assert words[-4:] == ["-e", "ssh -p 2222", "/home/me/a b.py", "me@node2:/"]
    assert "--exclude=.ssh" in words


def test_hosts_without_a_common_subnet_use_the_route_that_ssh_took():
    first = board(("home", "192.168.1.5/24", {}), ("vpn", "100.64.0.1/32", {}))
    second = board(
        ("work", "10.9.0.5/24", {}), ("vpn", "100.64.0.2/32", {}), ssh=["100.64.0.1", "100.64.0.2"]
    )
    assert names(network.candidates([first, second])) == [["vpn", "vpn"]]


def test_quoted_output_holds_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_reports")
    output = "bad hf_not_for_reports\n\x1b at https://me:pass@example.org/x"
    assert sanitize(output) == "bad $HF_TOKEN at https://example.org/x"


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
