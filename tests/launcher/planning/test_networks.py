"""The choice of a network, also for hardware that the test hosts lack."""

import ipaddress
from types import SimpleNamespace

import pytest

from pytorch_mpi.cluster.node import Node
from pytorch_mpi.cluster.records import Interface
from pytorch_mpi.planning import command_line, networks


def board(*interfaces, ssh=()):
    def interface(name, address, facts):
        address = ipaddress.ip_interface(address)
        return Interface(name, str(address.ip), str(address.network), **facts)

    return SimpleNamespace(interfaces=[interface(*each) for each in interfaces], ssh_addresses=ssh)


def ranked(boards, wanted=None):
    usable = networks.usable(dict(enumerate(each.interfaces for each in boards)), wanted)
    by_ssh = {address for each in boards for address in each.ssh_addresses}
    return [[end.name for end in ends.values()] for ends in networks.candidates(usable, by_ssh)]


def test_roce_comes_before_fast_before_slow_before_wireless():
    def spark(number):
        return board(
            ("wifi", f"10.0.0.{number}/24", {"is_wireless": True}),
            ("docker0", f"172.17.0.{number}/16", {"speed": 10_000}),
            ("usb0", "192.168.55.1/24", {"speed": 10_000}),
            ("slow", f"10.1.0.{number}/24", {"speed": 1000}),
            ("fast", f"10.2.0.{number}/24", {"speed": 400_000}),
            ("roce", f"10.3.0.{number}/24", {"speed": 200_000, "roce_port": "mlx5_0:1"}),
            ssh=["10.0.0.1", "10.0.0.2"],
        )

    sparks = [spark(1), spark(2)]
    assert ranked(sparks) == [[n, n] for n in ("roce", "fast", "slow")]
    assert ranked(sparks, "wifi") == [["wifi", "wifi"]]
    assert ranked(sparks, "10.1.0.7/16") == [["slow", "slow"]]
    assert ranked(sparks, "usb0") == []


def test_the_cable_beats_wifi_in_the_same_subnet():
    def at_home(number):
        wifi = ("wlan0", f"192.168.1.{number}/24", {"is_wireless": True})
        return board(wifi, ("eth0", f"192.168.1.{number + 10}/24", {"speed": 1000}))

    assert ranked([at_home(1), at_home(2)])[0] == ["eth0", "eth0"]


def test_hosts_without_a_common_subnet_use_the_route_that_ssh_took():
    first = board(("home", "192.168.1.5/24", {}), ("vpn", "100.64.0.1/32", {}))
    second = board(
        ("work", "10.9.0.5/24", {}), ("vpn", "100.64.0.2/32", {}), ssh=["100.64.0.1", "100.64.0.2"]
    )
    assert ranked([first, second]) == [["vpn", "vpn"]]


@pytest.mark.parametrize(
    ("names", "wifi", "expected"),
    [("aa", "10.0.0.9", "a"), ("ab", "10.0.1.9", "10.0.0.0/24"), ("ab", "10.0.0.9", "")],
)
def test_mpiruns_network_never_comes_to_two_interfaces(names, wifi, expected):
    others, network = [[], [Interface("wlan", wifi, "")]], {}
    for number, (name, more) in enumerate(zip(names, others, strict=True), start=1):
        end = Interface(name, f"10.0.0.{number}", "10.0.0.0/24")
        network[Node(None, None, SimpleNamespace(interfaces=[end, *more]))] = end
    assert command_line.name_in_one_word(network) == expected


def test_a_first_address_comes_before_a_second_that_is_as_good():
    def with_alias(number):
        first, second = f"10.1.0.{number}", f"10.2.0.{number}"
        own = ("eth0", f"{first}/24", {}), ("eth0:1", f"{second}/24", {"is_first": False})
        return board(*own, ssh=[second])

    assert ranked([with_alias(1), with_alias(2)]) == [["eth0"] * 2, ["eth0:1"] * 2]
