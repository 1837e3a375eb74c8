"""The choice of links, for cabling that the test hosts lack."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.cluster.records import Interface
from pytorch_mpi.doctor.link_checks import describe_cabling
from pytorch_mpi.planning import links, routes


def link(name, nodes, speed, measured=None, **facts):
    return links.Link(
        {n: Interface(name, f"{name}.{n}", name, speed, **facts) for n in nodes}, measured
    )


def chosen(nodes, *candidates):
    return {end.name for each in links.select(candidates, nodes) for end in each.ends.values()}


def test_links_of_like_rates_are_used_together_and_a_much_slower_one_is_not():
    both = [link("a", "12", 2500), link("b", "12", 2000)]
    assert chosen(2, link("slow", "12", 1000), *both) == {"a", "b"}
    assert chosen(2, link("wifi", "12", 2400, is_wireless=True), link("a", "12", 1000)) == {"a"}


def test_a_measurement_counts_only_where_it_falls_far_short():
    assert chosen(2, link("a", "12", 10_000, 940), link("b", "12", 2500, 2300)) == {"b"}
    assert chosen(2, link("a", "12", 100_000, 9000), link("b", "12", 10_000, 9400)) == {"a"}
    assert chosen(2, link("a", "12", 0, 2300), link("b", "12", 1000, 940)) == {"a"}


def test_a_ring_of_four_is_taken_if_it_is_better_than_the_network_that_reaches_all():
    ring = [link(pair, pair, 100_000, roce_port="r:1") for pair in ("12", "23", "34", "14")]
    management = link("lan", "1234", 10_000)
    slow_diagonals = [link(pair, pair, 10_000) for pair in ("13", "24")]
    assert chosen(4, management, *ring, *slow_diagonals) == {"12", "23", "34", "14"}
    assert chosen(4, management, *ring[:3]) == {"12", "23", "34"}
    assert chosen(4, management, *ring[::2]) == {"lan"}
    assert chosen(4, link("lan", "1234", 100_000, roce_port="r:1"), *ring) == {"lan"}
    slow_ring = [link(pair, pair, 10_000, roce_port="r:1") for pair in ("12", "23", "34", "14")]
    assert chosen(4, link("lan", "1234", 100_000), *slow_ring) == {"lan"}
    across = [link(pair, pair, 100_000, roce_port="r:1") for pair in ("13", "24")]
    assert chosen(4, management, *ring, *across) == {"12", "23", "34", "14", "13", "24"}


@pytest.mark.parametrize(
    ("own", "with_relays"),
    [
        ("rc,sm", "rc,sm,tcp"),
        ("rc,tcp",) * 2,
        ("all",) * 2,
        ("^tcp", "all"),
        ("^cuda,tcp", "^cuda"),
    ],
)
def test_the_users_list_of_ucx_transports_gains_tcp_only_where_some_hosts_have_no_cable(
    own, with_relays
):
    lan = Interface("eth0:1", "10.0.0.1", "10.0.0.0/24", 1000)
    cable = Interface("cable", "10.1.0.1", "10.1.0.0/24", 100_000, roce_port="r:1")
    facts, given = (lan, [lan, cable], []), {"UCX_TLS": own}
    assert "UCX_TLS" not in routes.for_mpi(*facts, [cable.address], given)
    variables = routes.for_mpi(*facts, [cable.address, "relayed"], given)
    assert variables["UCX_TLS"] == with_relays
    assert "OMPI_MCA_btl_tcp_latency_eth0:1" in variables


def test_hosts_that_a_router_joins_take_no_cables_that_need_relays():
    routed = links.Link({n: Interface("lan", f"{n}.1", f"{n}.0/24", 1000) for n in "123"})
    assert chosen(3, routed, link("a", "12", 10_000), link("b", "23", 10_000)) == {"lan"}


@pytest.mark.parametrize(
    ("cables", "expected"),
    [
        ("13 32 24 41 41", "a ring, 1 - 3 - 2 - 4 - 1"),
        ("31 14 42", "a line, 2 - 4 - 1 - 3"),
        ("14 24 34", "1 - 4, 2 - 4, 3 - 4"),
        ("12 34", "1 - 2, 3 - 4"),
        ("", None),
    ],
)
def test_the_doctor_names_the_cabling(cables, expected):
    class Name(str):
        name = property(str)

    nodes = [*map(Name, "1234")]
    found = [link("lan", nodes, 1000), *(link(ends, ends, 10_000) for ends in cables.split())]
    assert describe_cabling(found, nodes) == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(2, 4))
def test_every_two_nodes_get_a_way_that_is_not_much_slower_than_the_common_one(data, count):
    speeds = st.sampled_from([100, 1000, 2000, 2500, 10_000])
    members = st.sets(st.integers(0, count - 1), min_size=2)
    common = link("lan", range(count), data.draw(speeds))
    drawn = data.draw(st.lists(st.tuples(members, speeds), max_size=10))
    others = [link(str(number), *each) for number, each in enumerate(drawn)]
    taken = links.select([common, *others], count)
    reached = {0}
    for _ in range(count):
        reached.update(*(each.ends for each in taken if not reached.isdisjoint(each.ends)))
    assert len(reached) == count
    assert min(each.rate for each in taken) >= 0.6 * common.rate


def test_a_second_address_or_a_second_port_in_one_subnet_is_no_second_link():
    class Node(SimpleNamespace):
        __hash__ = object.__hash__

    def node(number):
        own = [("wlan0", 1, 0), ("eth0", 1, 1000), ("eth0", 2, 1000), ("eth0:1", 3, 0)]
        interfaces = [
            Interface(
                name,
                f"10.{subnet}.{index}.{number}",
                f"10.{subnet}.0.0/16",
                speed,
                is_first=index < 2,
            )
            for index, (name, subnet, speed) in enumerate(own)
        ]
        return Node(machine=SimpleNamespace(interfaces=interfaces))

    (only,) = links.find([node(1), node(2)])
    assert [end.address for end in only.ends.values()] == ["10.1.1.1", "10.1.1.2"]
