"""An agent's TCP ports serve only the job's own callers."""

import socket
from contextlib import closing
from dataclasses import replace

import pytest

from pytorch_mpi.agent import lifeline, listeners, probes


def test_a_port_sends_nothing_without_its_key_and_no_stranger_holds_it_up():
    with closing(listeners.Listener("127.0.0.1", probes.send_zeros)) as listener:
        endpoint = listener.endpoint
        with socket.create_connection((endpoint.address, endpoint.port)) as silent:
            assert probes.find_obstacle(replace(endpoint, key="0" * 32)) == probes.NO_DATA
            assert probes.find_obstacle(endpoint) is None
            silent.setblocking(False)
            with pytest.raises(BlockingIOError):
                silent.recv(1)
    assert probes.find_obstacle(endpoint) == "Connection refused"


def test_a_stranger_cannot_take_a_lifeline():
    broken = []
    endpoint = lifeline.offer("127.0.0.1", 10, lambda: broken.append(True))
    with listeners.connect(replace(endpoint, key="0" * 32)) as stranger:
        assert stranger.recv(1) == b""
    with listeners.connect(endpoint) as own:
        own.shutdown(socket.SHUT_WR)
        assert own.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        listeners.connect(endpoint)
    assert not broken
