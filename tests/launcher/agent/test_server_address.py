"""Whether a server may listen somewhere."""

import socket

import pytest

from pytorch_mpi.agent.ranks.server_address import Address


def test_a_server_that_is_still_loading_keeps_its_port():
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = Address(*other.getsockname(), None)
        assert address.answers()
        with pytest.raises(OSError, match="in use"):
            address.claim()
    with address.claim():
        assert not address.answers()
        with pytest.raises(OSError, match="in use"):
            address.claim()
    address.claim().close()


def test_only_a_socket_that_nobody_answers_is_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "server"
    address = Address("", 0, file.name)
    file.write_text("notes")
    with pytest.raises(OSError, match="in use"):
        address.claim()
    assert file.read_text() == "notes"
    file.unlink()
    with socket.create_server(file.name, family=socket.AF_UNIX):
        with pytest.raises(OSError, match="in use"):
            address.claim()
        assert address.answers()
    address.claim().close()
    assert not file.exists()
