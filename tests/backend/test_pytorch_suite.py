"""The distributed tests that ship in PyTorch, on three ranks."""

import json
import sys
from collections import Counter

import jobs
import pytest
import torch

# Every test that passes in the default environment, so that none turns into a skip unnoticed.
PASSES = jobs.HERE / "pytorch_suite_passes.txt"
LISTED_VERSION = "2.13"


@pytest.mark.slow
def test_pytorchs_own_distributed_suite(tmp_path, capsys):
    command = [*jobs.mpirun(3), sys.executable, jobs.HERE / "pytorch_suite.py", tmp_path]
    jobs.finish(jobs.start(command), patience=4 * jobs.PATIENCE).succeeded()
    verdicts = json.loads((tmp_path / "verdicts.json").read_text())
    with capsys.disabled():
        print()
        for verdict, count in Counter(verdicts.values()).most_common():
            print(f"{count:4} {verdict}")
    passed = {name for name, verdict in verdicts.items() if verdict == "passed"}
    if torch.__version__.startswith(f"{LISTED_VERSION}."):
        assert passed == set(PASSES.read_text().split()), f"see {tmp_path}/verdicts.json"
    else:
        # Each version has other tests and skips, so ask only for one from each family.
        families = ("all_reduce_group_sum", "send_recv", "DistributedDataParallelCPU")
        assert passed >= {f"test_{name}" for name in families}
