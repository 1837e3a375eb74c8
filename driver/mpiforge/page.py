"""A published channel's index.html. The same records always give the same bytes."""

from collections.abc import Sequence

from mpiforge import published, templating
from mpiforge.instructions import CHANNEL_ORDER, Offer

NAME = "index.html"
_MARK = '<meta name="generator" content="mpiforge">'


def render(offers: Sequence[Offer]) -> bytes:
    text = templating.render(
        NAME,
        offers=offers,
        mark=_MARK,
        record_name=published.record_name,
        channel_order=CHANNEL_ORDER,
    )
    return text.encode(errors="replace")


def is_ours(data: bytes) -> bool:
    return _MARK.encode() in data
