"""A pytest plug-in. In CI, it fails a test that is skipped for a reason which is not listed here.

A test that has quietly stopped running would otherwise look like one that passes.
"""

import os

import pytest

EXPECTED = (
    "the test-mixed task runs it, with a second environment",
    # Some tests are for later versions of PyTorch than the environment's.
    "dist.gather_single came with PyTorch 2.14",
    "a dump can name a backend from PyTorch 2.16 on",
    "PyTorch 2.6 can abort only NCCL",
    "Gloo gets this barrier in PyTorch 2.6, also beside NCCL",
    "FSDP2 needs a GPU in this PyTorch",
    "this PyTorch has no analyser",
    "this PyTorch has no NCCL",
    "this PyTorch has its own NCCL",
    "this PyTorch's groups have no set_timeout",
    "this kernel has no BBR",
    "the link did not outrun the cores in any of five jobs",
    "this machine allows no control group with a limit on memory",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _judged((yield))


def _judged(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in EXPECTED:
            report.outcome, report.longrepr = "failed", f"CI does not expect this skip: {reason}"
    return report
