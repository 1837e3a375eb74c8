"""Properties of the address and record parsers, and of the order in which packages are sent."""

import json

from hypothesis import given
from hypothesis import strategies as st

from mpiforge.channel import instructions, mirror
from mpiforge.channel.records import Inputs, Record, parse_record
from mpiforge.errors import InputError
from mpiforge.publishing import page
from mpiforge.remote.address import parse_address

STARTS = st.sampled_from(["", "s3://", "HTTPS://", "file://", "quetz+http://", "ftp://", "s3:/"])
PARTS = st.lists(st.sampled_from([*"/:@?#.~% \0é[]", "..", "host", "9000", "t", "%00"]), max_size=8)


@given(STARTS, PARTS)
def test_any_address_is_refused_or_reads_back_as_itself(start, parts):
    try:
        address = parse_address(start + "".join(parts))
    except InputError:
        return
    assert parse_address(str(address)) == address
    assert ".." not in address.path.split("/")


@given(
    STARTS.filter(lambda start: start.endswith("//")),
    st.sampled_from(["me:{}@host/team", "{}@host", "host/team?token={}", "me:a/{}@host/team"]),
)
def test_an_address_with_a_secret_is_refused_without_repeating_it(start, rest):
    try:
        parse_address(start + rest.format("hunter2"))
    except InputError as error:
        assert "hunter2" not in str(error)
    else:
        raise AssertionError("it was accepted")


@given(st.permutations("abcdef"), st.data())
def test_each_package_is_sent_after_those_that_it_needs(names, data):
    records = []
    for index, name in enumerate(names):
        # `gone` stands for a package that was pruned from the channel.
        needs = data.draw(st.sets(st.sampled_from([*names[:index], "gone"])))
        against = {need: f"{need}-1-0" for need in needs}
        inputs = Inputs("linux-64", "", [], {}, {}, {})
        records.append(Record(name, "1", "0", 0, "linux-64", "t", "", inputs, against, {}, []))
    order = [r.package for r in instructions.in_order(data.draw(st.permutations(records)))]
    assert sorted(order) == sorted(names)
    for record in records:
        for need in record.built_against.keys() - {"gone"}:
            assert order.index(need) < order.index(record.package)


@given(st.data(), st.sampled_from([None, 7, "x", [], [{}], [7], {}, {"a": None}, {"a": {}}]))
def test_a_mangled_record_is_refused_or_can_be_shown(data, junk):
    inputs = Inputs("linux-64", "", [], {}, {"app": {"spec": "app", "build": "0"}}, {})
    sources = [{"name": "app", "sha256": "0"}]
    whole = Record("app", "1", "0", 0, "linux-64", "t", "", inputs, {}, {}, sources)
    fields = whole.to_json()
    part = data.draw(st.sampled_from([fields, fields["inputs"], fields["sources"][0]]))
    part[data.draw(st.sampled_from(sorted(part)))] = junk
    try:
        records = [whole, parse_record(json.dumps(fields).encode(), "there")]
    except InputError as error:
        assert "there" in error.summary
    else:
        assert b"conda install" in page.render(instructions.for_targets(records, ["channel"]))
        assert mirror.hidden(records)
