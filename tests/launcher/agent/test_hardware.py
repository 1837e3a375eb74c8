"""What an agent finds of hardware that the test hosts lack."""

import io
import os
from dataclasses import astuple

import pytest
from file_trees import write

from pytorch_mpi.agent import health, interfaces, machine
from pytorch_mpi.cluster.records import Health


def test_a_jetson_has_one_gpu_whatever_its_devices(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "dev").mkdir()
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / "dev" / name).touch()
    assert machine.count_gpus(tmp_path) == 2
    (tmp_path / "dev/nvmap").touch()
    assert machine.count_gpus(tmp_path) == 1


@pytest.fixture
def add_port(tmp_path):
    def add(device, state, link_layer, interface=None, has_device_file=True):
        folder = tmp_path / "sys/class/infiniband" / device
        verbs = f"uverbs{len(list(tmp_path.glob('sys/class/infiniband/*')))}"
        for each in ("ports/1/gid_attrs/ndevs", f"device/infiniband_verbs/{verbs}"):
            (folder / each).mkdir(parents=True)
        (folder / "ports/1/state").write_text(f"{state}\n")
        (folder / "ports/1/link_layer").write_text(f"{link_layer}\n")
        if interface:
            (folder / "ports/1/gid_attrs/ndevs/0").write_text(f"{interface}\n")
        if has_device_file:
            (tmp_path / "dev/infiniband").mkdir(parents=True, exist_ok=True)
            (tmp_path / "dev/infiniband" / verbs).touch()

    return add


def test_a_spark_has_two_roce_ports_for_its_one_cable(tmp_path, add_port):
    add_port("rocep1s0f0", "4: ACTIVE", "Ethernet", "enp1s0f0np0")
    add_port("rocep1s0f1", "1: DOWN", "Ethernet", "enp1s0f1np1")
    add_port("roceP2p1s0f0", "4: ACTIVE", "Ethernet", "enP2p1s0f0np0")
    add_port("roceP2p1s0f1", "1: DOWN", "Ethernet", "enP2p1s0f1np1")
    assert {
        interface: name for name, interface in interfaces.find_rdma_ports(tmp_path).items()
    } == {
        "enp1s0f0np0": "rocep1s0f0:1",
        "enP2p1s0f0np0": "roceP2p1s0f0:1",
    }
    assert interfaces.find_infiniband(tmp_path) == []


def test_an_infiniband_port_needs_a_subnet_manager_and_its_device_file(tmp_path, add_port):
    add_port("mlx5_0", "4: ACTIVE", "InfiniBand")
    add_port("mlx5_1", "2: INIT", "InfiniBand")
    add_port("mlx5_2", "4: ACTIVE", "InfiniBand", has_device_file=False)
    assert interfaces.find_infiniband(tmp_path) == ["mlx5_0:1"]


def test_a_jetsons_health_is_that_since_the_job_began(tmp_path):
    thermal, events = "sys/class/thermal", "sys/class/hwmon/hwmon3/oc3_event_cnt"
    modes = "# < POWER_MODEL ID=1 NAME=OLD >\n< POWER_MODEL ID=10 NAME=MAXN >\n"
    board = {"etc/nvpmodel.conf": modes + "< POWER_MODEL ID=1 NAME=15W >", events: "40\n"}
    board["var/lib/nvpmodel/status"] = "pmode:0001 fmode:quiet"
    for n, (kind, state) in enumerate([("pwm-fan", "3"), ("devfreq-17000000.gpu", "0")]):
        board |= {f"{thermal}/cooling_device{n}/type": kind}
        board |= {f"{thermal}/cooling_device{n}/cur_state": state}
    write(
        tmp_path,
        board | {f"{thermal}/thermal_zone{n}/temp": t for n, t in enumerate(["71500", ""])},
    )
    log = health.HealthLog(tmp_path)
    assert log.sample() == Health("15W", 71.5, 0, 0, 71.5)
    write(tmp_path, {events: "47", f"{thermal}/thermal_zone0/temp": "60000"})
    write(tmp_path, {f"{thermal}/cooling_device1/cur_state": "2"})
    mode, highest, throttled, count, now = astuple(log.sample())
    assert (mode, highest, throttled > 0, count, now) == ("15W", 71.5, True, 7, 60)
    assert health.HealthLog(tmp_path / "absent").sample() == Health()


def test_a_thermal_zone_that_gives_eagain_leaves_the_others_in_the_report(tmp_path, monkeypatch):
    """As the zones of an Orin Nano's idle engines do, and an empty pipe that does not block."""
    idle = tmp_path / "sys/class/thermal/thermal_zone0/temp"
    write(tmp_path, {idle: "", "sys/class/thermal/thermal_zone1/temp": "48000"})
    empty, its_writer = os.pipe2(os.O_NONBLOCK)
    real = io.open
    monkeypatch.setattr(
        io, "open", lambda path, *a, **k: real(empty if path == idle else path, *a, **k)
    )
    assert health.HealthLog(tmp_path).sample().highest_celsius == 48
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.close(empty)
    os.close(its_writer)
