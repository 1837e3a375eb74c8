"""How many ranks each host runs."""

import pytest

from pytorch_mpi.cluster import hostfile
from pytorch_mpi.errors import InputError
from pytorch_mpi.planning import placement


@pytest.mark.parametrize(
    ("text", "gpus", "ranks", "expected"),
    [
        ("a\nb", [0, 0], None, [1, 1]),
        ("a\nb", [4, 1], None, [4, 1]),
        ("a:2\nb:3", [8, 8], None, [2, 3]),
        ("a:2\nb:3", [0, 0], 3, [2, 1]),
        ("a:2\nb:3", [0, 0], 1, [1, 0]),
        ("a\nb\nc", [0, 0, 0], 7, [3, 2, 2]),
        ("a:1\nb", [0, 0], 4, [1, 3]),
        ("a slots=1 max_slots=2\nb:1\nc:0", [0, 0, 0], 6, [2, 4, 0]),
    ],
)
def test_ranks_fill_the_slots_and_then_spread(text, gpus, ranks, expected):
    assert placement.place(hostfile.parse(text, "file"), gpus, ranks) == expected


@pytest.mark.parametrize(
    ("text", "message"), [("a max_slots=2", "max_slots allows 2"), ("a slots=0", "slots=0")]
)
def test_ranks_that_do_not_fit_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        placement.place(hostfile.parse(text, "file"), [0], 3)


@pytest.mark.parametrize(
    ("left", "ranks", "expected"),
    [("a\nb\nc", 4, 3), ("a\nb\nc", 3, 3), ("a\nb\nc", 8, 6), ("a:4\nb:4\nc:1", 10, 9)],
)
def test_after_one_of_four_hosts_is_lost_no_other_is_crowded(left, ranks, expected):
    assert placement.ranks_left(hostfile.parse(left, "file"), [1, 1, 1], ranks, 4) == expected
