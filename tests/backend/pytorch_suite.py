"""Runs the distributed tests that ship in PyTorch, as one rank of an mpirun job.

PyTorch's own runner starts its processes itself, which MPI cannot join. This one gives each test a
fresh default group instead, and writes each test's verdict to FOLDER/verdicts.json.
"""

import json
import os
import sys
import unittest
from datetime import timedelta
from pathlib import Path

FOLDER = Path(sys.argv[1])
# The suite reads these when it is imported.
os.environ.update(
    BACKEND="mpi", TEMP_DIR=str(FOLDER), WORLD_SIZE=os.environ["OMPI_COMM_WORLD_SIZE"]
)


def load_suite():
    from torch.testing._internal.common_distributed import DistTestCases

    for feature in ("ddp", "subgroup"):
        DistTestCases.backend_feature[feature].add("mpi")

    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        file_name = str(FOLDER / "store")

    return Suite


def run(test, name):
    """Return "passed", or why the test was skipped. A failure ends the job."""
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.common_utils import set_rng_seed

    body = getattr(test, name)
    if getattr(body, "__unittest_skip__", False):
        return f"skipped: {body.__unittest_skip_why__}"
    set_rng_seed(1234)
    try:
        body()
    except unittest.SkipTest as skip:
        return f"skipped: {skip}"
    except SystemExit as stop:
        reasons = {skip.exit_code: skip.message for skip in TEST_SKIPS.values()}
        return f"skipped: {reasons[stop.code]}"
    return "passed"


def main():
    import torch.distributed as dist

    for name in ("barrier", "test_dir"):
        (FOLDER / name).mkdir(exist_ok=True)
    suite, verdicts = load_suite(), {}
    for name in sys.argv[2:] or unittest.TestLoader().getTestCaseNames(suite):
        sys.excepthook = sys.__excepthook__  # Each start adds a prefix to tracebacks.
        dist.init_process_group("mpi", timeout=timedelta(seconds=120))
        if suite.rank == 0:
            print(name, flush=True)
        verdicts[name] = run(suite(name), name)
        if dist.is_initialized():
            dist.destroy_process_group()
    if suite.rank == 0:
        (FOLDER / "verdicts.json").write_text(json.dumps(verdicts, indent=2))


if __name__ == "__main__":
    main()
