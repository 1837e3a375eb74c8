"""What the report of a job concludes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.cluster.host import Host
from pytorch_mpi.cluster.node import Node
from pytorch_mpi.cluster.records import Usage
from pytorch_mpi.jobs import report
from pytorch_mpi.jobs.supervision import Outcome

EVEN = report.RankReport(0, "a", 95, 2, 3, 0, 0)


@pytest.mark.parametrize(
    ("first", "second", "circumstances", "advice"),
    [
        ({}, {}, {}, "computed for 95% of the time. More or faster boards"),
        ({}, {"power_mode": "15W"}, {}, "computed for 95% of the time. Raise the power mode of b"),
        ({"computing_seconds": 55, "waiting_seconds": 42}, {}, {}, "rank 1, on b, for 40%"),
        ({"waiting_seconds": 42}, {"overcurrent_events": 900}, {}, "power supply of b"),
        ({"waiting_seconds": 42}, {"waiting_seconds": 40}, {}, "waited for each other in turn"),
        ({"transferring_seconds": 90}, {}, {"is_wireless": True}, "by cable"),
        ({"transferring_seconds": 90}, {}, {"compression": "off"}, "Unset PYTORCH_MPI_COMP"),
        ({"transferring_seconds": 90}, {}, {"compression": "int8"}, "Accumulate gradients"),
        ({"transferring_seconds": 90}, {}, {"may_compress": True}, "--gradients compressed"),
    ],
)
def test_the_advice_is_for_the_largest_loss(first, second, circumstances, advice):
    ranks = [replace(EVEN, **first), replace(EVEN, rank=1, host="b", **second)]
    assert advice in report.advise(ranks, **circumstances)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.integers(0, 100)] * 3), max_size=5))
def test_any_times_get_advice_and_the_slowest_has_waited_least(times):
    ranks = [report.RankReport(rank, "a", *each, 0, 0) for rank, each in enumerate(times)]
    assert report.advise(ranks).endswith(".")
    if slowest := report.find_slowest(ranks):
        assert slowest.waiting_seconds == min(waiting for _, waiting, _ in times)
        assert slowest.waiting_seconds < max(waiting for _, waiting, _ in times)


@pytest.mark.parametrize(
    ("status", "was_interrupted", "has_advice"),
    [(0, False, True), (143, True, True), (1, False, False)],
)
def test_a_crash_gets_the_table_and_no_advice(status, was_interrupted, has_advice):
    node, layout = Node(Host("a"), None, None), SimpleNamespace(links=[])
    usage = {0: (node, Usage(0, 100, 2, 3, 0, 0))}
    outcome = Outcome(layout, status=status, was_interrupted=was_interrupted, usage=usage)
    made = report.make(outcome, {}, 0)
    assert (made.ranks, bool(made.advice)) == ([EVEN], has_advice)
