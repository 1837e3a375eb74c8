"""Records arrive as they were sent, among whatever else a host prints."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.cluster import connection, protocol
from pytorch_mpi.cluster.records import Answer, Call, Endpoint, Event, Health, Interface

# Names of files that are not UTF-8 have such characters.
TEXTS = st.text(st.characters() | st.characters(min_codepoint=0xDC80, max_codepoint=0xDCFF))
RECORDS = st.one_of(
    st.builds(Interface, TEXTS, TEXTS, TEXTS), st.builds(Endpoint, key=TEXTS), st.builds(Health)
)
VALUES = st.recursive(RECORDS | TEXTS | st.none(), st.lists, max_leaves=4)


@settings(derandomize=True, deadline=None, database=None)
@given(st.builds(Call, TEXTS, st.lists(VALUES)) | st.builds(Answer, TEXTS, VALUES))
def test_a_record_takes_one_line_and_follows_a_greeting_that_has_no_newline(record):
    [line] = (b"Welcome!" + protocol.encode(record)).splitlines()
    assert protocol.decode(line) == record


@pytest.mark.parametrize("text", ['{"": "Popen"}', '{"": "Event", "odd": 1}', '{"": []}', "{"])
def test_what_is_no_record_is_not_taken_for_one(text):
    assert protocol.decode(f"@pytorch-mpi {text}".encode()) is None


def test_the_first_two_lines_stay_as_every_release_expects_them():
    assert connection.LOGIN == b'@pytorch-mpi {"": "Event", "kind": "login", "number": null}\n'
    hello = b'@pytorch-mpi {"": "Event", "kind": "hello", "number": 9}'
    assert protocol.decode(hello) == Event("hello", 9)
