"""The distributed tests that ship in PyTorch, on three ranks."""

import json
import sys
from collections import Counter

import jobs
import pytest


@pytest.mark.slow
def test_pytorchs_own_distributed_suite(tmp_path, capsys):
    command = [*jobs.mpirun(3), sys.executable, jobs.HERE / "pytorch_suite.py", tmp_path]
    jobs.finish(jobs.start(command), patience=4 * jobs.PATIENCE).succeeded()
    verdicts = json.loads((tmp_path / "verdicts.json").read_text())
    with capsys.disabled():
        print()
        for verdict, count in Counter(verdicts.values()).most_common():
            print(f"{count:4} {verdict}")
    # One from each family, so that a suite that skips everything does not pass.
    for name in ("all_reduce_group_sum", "send_recv", "DistributedDataParallelCPU"):
        assert verdicts[f"test_{name}"] == "passed"
