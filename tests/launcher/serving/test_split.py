"""Which split `serve` chooses."""

import itertools
from dataclasses import replace

import llama
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.errors import CommandError, InputError
from pytorch_mpi.serving import model, split
from pytorch_mpi.serving.options import Options
from pytorch_mpi.serving.split import Links, Rank, Split, Wishes

LLAMA = model.describe(llama.CONFIG, {"model.safetensors": llama.BYTES}, Options())
# As if it were quantized to 4 bits.
SMALL = replace(LLAMA, layer_bytes=LLAMA.layer_bytes / 4)
GIGABIT, SPARKS_CABLE = Links(118e6, 0.5e-3), Links(12e9, 10e-6)


def boards(*gigabytes, bandwidth=100e9):
    return [Rank(f"node{n}", room * 1e9, bandwidth) for n, room in enumerate(gigabytes, start=1)]


def choose(ranks, links=GIGABIT, of=LLAMA, **wishes):
    return split.choose(of, ranks, links, Wishes(**wishes))


def test_a_gigabit_gets_a_pipeline_and_a_fast_cable_tensor_parallelism():
    chosen, reason = choose(boards(5, 5, 5, 5), of=SMALL)
    assert (chosen.tensor, len(chosen.layers)) == (1, 4)
    assert reason.startswith("on links of 944 Mbit/s with 0.50 ms of delay, a token should take")
    assert choose(boards(100, 100, bandwidth=270e9), SPARKS_CABLE)[0] == Split(2, [32])


def test_tensor_parallelism_must_gain_more_than_a_jetson_loses_without_graphs():
    links, plain = Links(117e6, 0.15e-3), boards(12, 12)
    assert choose(plain, links)[0].tensor == 2
    chosen, reason = choose([each._replace(launching=1e-3) for each in plain], links)
    assert chosen.tensor == 1 and "which gains too little" in reason


def test_the_heads_rule_tensor_parallelism_out():
    chosen, reason = choose(boards(9, 9, 9), SPARKS_CABLE)
    assert (chosen.tensor, reason) == (1, "its 32 attention heads do not divide by 3")
    assert choose(boards(*[9] * 6), SPARKS_CABLE)[0].tensor == 2
    # Each of 8 key-value heads is then on two ranks.
    assert LLAMA.obstacle_to(16) is None
    assert replace(LLAMA, heads=24, key_heads=8).obstacle_to(3).startswith("its 8 key-value")


def test_layers_follow_the_room_that_the_embeddings_leave():
    rooms = [(n * 1.1 * LLAMA.layer_bytes + llama.TABLE_BYTES) / 1e9 for n in (8, 24)]
    assert choose(boards(*rooms))[0] == Split(1, [8, 24])


def test_a_faster_split_that_does_not_fit_is_passed_over():
    chosen, reason = choose(boards(60, 6), SPARKS_CABLE)
    assert chosen.tensor == 1
    assert reason == "tensor parallelism over 2 ranks would not fit into node2's memory"


def test_a_model_that_cannot_fit_is_refused_with_the_figures():
    with pytest.raises(CommandError, match=r"take 16.1 GB.*node1 4.0 GB, node2 4.5 GB") as refusal:
        choose(boards(4, 4.5))
    assert refusal.value.exit_code == 1


@pytest.mark.parametrize(
    ("wishes", "expected"),
    [
        ({"tensor": 4}, Split(4, [32])),
        ({"tensor": 2}, Split(2, [16, 16])),
        ({"stages": 2}, Split(2, [16, 16])),
        ({"layers": [2, 30]}, Split(2, [2, 30])),
        ({"layers": [1, 1, 1, 29]}, Split(1, [1, 1, 1, 29])),
    ],
)
def test_the_users_choice_wins(wishes, expected):
    assert choose(boards(20, 20, 20, 20), **wishes) == (expected, "you have asked for it")


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"tensor": 2}, "does not divide the job's 3 ranks.*-n 2"),
        ({"tensor": 3}, "since its 32 attention heads do not divide by 3"),
        ({"layers": [10, 10, 10]}, "does not share 32 layers among 3 stages"),
        ({"layers": [16, 16], "stages": 3}, "does not share 32 layers among 3 stages"),
    ],
)
def test_a_choice_that_cannot_work_is_explained(wishes, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        choose(boards(20, 20, 20), **wishes)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.lists(st.integers(-2, 12), min_size=1, max_size=4),
    st.integers(4, 9),
    st.integers(0, 3),
    st.booleans(),
)
def test_a_pipeline_is_found_whenever_one_fits(rooms, layers, table, is_tied):
    of = replace(LLAMA, layers=layers, layer_bytes=1e9, table_bytes=table * 1e9, is_tied=is_tied)

    def fits(counts):
        needs = list(counts)
        needs[0] += table
        needs[-1] += 0 if is_tied and len(rooms) == 1 else table
        return sum(counts) == layers and all(map(int.__le__, needs, rooms))

    if any(map(fits, itertools.product(range(1, layers + 1), repeat=len(rooms)))):
        assert fits(choose(boards(*rooms), of=of, tensor=1)[0].layers)
    else:
        with pytest.raises(CommandError, match="does not fit"):
            choose(boards(*rooms), of=of, tensor=1)
