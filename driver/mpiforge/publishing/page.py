"""A published channel's index.html. The same records always give the same bytes."""

from collections.abc import Sequence

from mpiforge.base import templating
from mpiforge.channel.instructions import CHANNEL_ORDER, InstallInstructions

NAME = "index.html"
_MARK = '<meta name="generator" content="mpiforge">'


def render(targets: Sequence[InstallInstructions]) -> bytes:
    text = templating.render(NAME, targets=targets, mark=_MARK, channel_order=CHANNEL_ORDER)
    return text.encode(errors="replace")


def is_ours(data: bytes) -> bool:
    return _MARK.encode() in data
