"""The steps that the report predicts for other numbers of boards."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.cluster.records import Bucket, Step
from pytorch_mpi.jobs import report
from pytorch_mpi.jobs.prediction import Link, predict

# It carries 100 MB a second.
LINK = Link(800 / 0.94, delay_seconds=0)


def step_of(*exchanges, seconds=1, **more):
    fields = {"other_calls": 0, "is_compressed": False, "lossless_share": 1, "codec_rate": 0} | more
    return Step(0, 10, seconds, 0, 0, 0, 0, seconds, exchanges=exchanges, **fields)


def last(size):
    return Bucket(0, size, size // 100, 0)


def test_a_ring_adds_its_time_to_the_step():
    predictions = predict(step_of([last(200_000_000)]), LINK)
    assert [each.exact_seconds for each in predictions] == [1, 3, 4, 4.5]
    assert [each.compressed_seconds for each in predictions] == [1, 1.02, 1.03, 1.035]
    assert predictions[2].exact_speed == 1


def test_other_calls_cost_nothing_on_one_board():
    predictions = predict(step_of([last(0)], other_calls=0.25), LINK)
    assert [each.exact_speed for each in predictions] == [1, 1.6, 3.2, 6.4]


@pytest.mark.parametrize(("lead", "seconds"), [(0.6, 1.1), (0.2, 1.4), (0, 1.6)])
def test_an_early_bucket_travels_during_the_backward_pass(lead, seconds):
    step = step_of([Bucket(lead, 50_000_000, 0, 0), last(10_000_000)])
    assert predict(step, LINK)[1].exact_seconds == seconds


@pytest.mark.parametrize(
    ("codec_rate", "may_code", "seconds"), [(1e9, True, 1.5), (1e9, False, 2), (1.5e8, True, 2)]
)
def test_the_lossless_codec_counts_where_the_backend_would_use_it(codec_rate, may_code, seconds):
    step = step_of([last(100_000_000)], lossless_share=0.5, codec_rate=codec_rate)
    assert predict(step, LINK, may_code=may_code)[1].exact_seconds == seconds


buckets = st.builds(Bucket, st.floats(0, 1), st.integers(0, 10**9), st.just(0), st.floats(0, 1))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(buckets, max_size=5), st.booleans(), st.integers(1, 10_000))
def test_no_board_does_more_than_its_share_and_no_faster_link_is_slower(early, compressed, rate):
    step, link = step_of([*early, last(1000)], is_compressed=compressed), Link(rate)
    faster = predict(step, replace(link, mbit_per_s=2 * rate))
    for slow, fast in zip(predict(step, link), faster, strict=True):
        assert 0 < slow.exact_speed <= fast.exact_speed <= slow.boards
        assert 0 < slow.compressed_speed <= fast.compressed_speed <= slow.boards


@pytest.mark.parametrize(
    ("size", "advice"),
    [
        (1_000_000, "3.9 times the work of this one, with exact gradients."),
        (200_000_000, "3.9 times the work of this one, with `--gradients compressed`."),
        (20_000_000_000, "compressed`. For more, accumulate gradients over several batches."),
    ],
)
def test_one_board_is_told_what_four_would_gain(size, advice):
    assert report.advise_on_boards(predict(step_of([last(size)]), LINK)).endswith(advice)
