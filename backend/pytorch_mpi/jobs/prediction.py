"""Predicts from one measured step how fast a job would train on other numbers of boards."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytorch_mpi.cluster.records import Bucket, Step

BOARDS = (1, 2, 4, 8)
# Ethernet's and TCP's headers take the rest.
_PAYLOAD = 0.94
# As in choose_exact_codec, in the extension.
_LEAST_LEAD_OF_CODEC = 2
# The messages that must follow one another in a bucket's exchange.
_EXACT_DELAYS, _COMPRESSED_DELAYS = 2, 8
# So much of compression's arithmetic holds up the backward pass. The rest comes after it.
_SHARE_IN_PASS = 0.5


@dataclass(frozen=True)
class Link:
    mbit_per_s: float
    delay_seconds: float = 0.0005
    is_measured: bool = False

    @classmethod
    def measured(cls, bytes_per_second: float, delay: float) -> "Link":
        return cls(round(bytes_per_second * 8e-6 / _PAYLOAD, 1), round(delay, 6), is_measured=True)

    @property
    def bytes_per_second(self) -> float:
        return self.mbit_per_s * _PAYLOAD / 8e-6


USUAL_LINK = Link(1000)


@dataclass(frozen=True)
class Prediction:
    """Each board has the batch of the measured one. A speed is in times the work of one board."""

    boards: int
    exact_seconds: float
    exact_speed: float
    compressed_seconds: float
    compressed_speed: float


def seconds_alone(step: Step) -> float:
    """Return the time that the step would take if no gradient travelled."""
    ahead = (bucket for buckets in step.exchanges for bucket in buckets[:-1])
    in_passes = _SHARE_IN_PASS * sum(bucket.compressing for bucket in ahead)
    # Where work overlaps, what has been taken off can be too much, but not the whole step.
    return max(step.computing - step.is_compressed * in_passes, step.computing / 2, 1e-6)


def predict(step: Step, link: Link, *, may_code: bool = True) -> list[Prediction]:
    pays = may_code and step.codec_rate >= _LEAST_LEAD_OF_CODEC * link.bytes_per_second
    share, alone = step.lossless_share if pays else 1, seconds_alone(step)

    def on(boards: int) -> Prediction:
        exact = compressed = alone + step.other_calls * (boards > 1)
        for buckets in step.exchanges if boards > 1 else ():
            exact += _wait_when_exact(buckets, boards, link, share)
            compressed += _wait_when_compressed(buckets, boards, link)
        figures = (exact, boards * alone / exact, compressed, boards * alone / compressed)
        return Prediction(boards, *(float(f"{each:.4g}") for each in figures))

    return [on(boards) for boards in BOARDS]


def _wait_when_exact(buckets: Sequence[Bucket], boards: int, link: Link, share: float) -> float:
    """Times count from the end of the backward pass, and the link carries a bucket at a time."""
    free = -float("inf")
    for bucket in buckets:
        takes = _all_reduce(bucket.bytes * share, boards, link, _EXACT_DELAYS)
        free = max(free, -bucket.lead) + takes
    return free


def _wait_when_compressed(buckets: Sequence[Bucket], boards: int, link: Link) -> float:
    free, delayed = -float("inf"), 0.0
    for bucket in buckets:
        delayed += _SHARE_IN_PASS * bucket.compressing
        takes = _all_reduce(bucket.factored_bytes, boards, link, _COMPRESSED_DELAYS)
        free = max(free, delayed - bucket.lead) + takes
    return free + (1 - _SHARE_IN_PASS) * sum(bucket.compressing for bucket in buckets)


def _all_reduce(size: float, boards: int, link: Link, delays: int) -> float:
    return 2 * (boards - 1) / boards * size / link.bytes_per_second + delays * link.delay_seconds
