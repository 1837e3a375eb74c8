"""How much memory a host offers."""

import pytest
from file_trees import write

from pytorch_mpi.agent.ranks import capacity
from pytorch_mpi.cluster.records import Pool

MEMINFO = {"proc/meminfo": "MemTotal:   8000 kB\nMemFree:  100 kB\nMemAvailable:  6000 kB\n"}


def test_cached_files_count_as_free(tmp_path):
    write(tmp_path, MEMINFO)
    assert capacity.of_main_memory(tmp_path) == Pool(6000 << 10, 8000 << 10)


def test_the_tightest_control_group_above_counts(tmp_path):
    groups = {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/memory.max": "5000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000\nshmem 200\nanon_thp 500\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
    }
    write(tmp_path, MEMINFO | groups)
    assert capacity.of_main_memory(tmp_path) == Pool(3800, 8000 << 10)


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("100, 200\n300, 400", [Pool(100 << 20, 200 << 20), Pool(300 << 20, 400 << 20)]),
        ("[N/A], [N/A]", []),
    ],
    ids=["two cards", "DGX Spark"],
)
def test_only_a_gpu_with_its_own_memory_is_listed(tmp_path, monkeypatch, listing, expected):
    write(tmp_path, {"nvidia-smi": f"#!/bin/sh\necho '{listing}'\n"})
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert capacity.of_gpus() == expected
