"""Tries and times a link: one agent sends zeros from the kinds of port that a job uses."""

import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pytorch_mpi.agent import listeners
from pytorch_mpi.agent.calls import remote
from pytorch_mpi.cluster.records import Endpoint

NO_DATA = "no data"

_MPI_PORTS = range(1024, 2048)
# More than a jumbo frame. The lines of a handshake would also pass a switch that drops those.
_TRIAL_BYTES = 16 << 10
_BLOCK_BYTES = 1 << 20
_ENDLESS, _ECHO = b"+", b"="
_ROUND_TRIPS = 31
# Part of the time goes to TCP's slow start and a shaper's burst, and is not counted.
_WARM_UP_SHARE = 0.25

_open: dict[str, list[listeners.Listener]] = {}


@remote
def listen(addresses: list[str], master_port: int) -> dict[str, list[Endpoint]]:
    """On each, open MASTER_PORT, a port of Open MPI's TCP layer, and one as mpirun and Gloo do."""
    for address in set(addresses) - _open.keys():
        kinds = ([master_port], _MPI_PORTS, ())
        _open[address] = [listeners.Listener(address, send_zeros, ports) for ports in kinds]
    return {address: [each.endpoint for each in _open[address]] for address in addresses}


@remote
def leave() -> None:
    """For a host that the job runs without."""
    close()


def close() -> None:
    while _open:
        for listener in _open.popitem()[1]:
            listener.close()


def send_zeros(caller: socket.socket) -> None:
    """The caller hangs up first, so that the port is free at once afterwards."""
    caller.sendall(bytes(_TRIAL_BYTES))
    while (asked := caller.recv(1)) == _ECHO:
        caller.sendall(asked)
    if asked == _ENDLESS:
        block = bytes(_BLOCK_BYTES)
        while True:
            caller.sendall(block)


@remote
def try_ports(endpoints: list[Endpoint]) -> list[str | None]:
    with ThreadPoolExecutor(max_workers=len(endpoints) or 1) as pool:
        return list(pool.map(find_obstacle, endpoints))


def find_obstacle(endpoint: Endpoint) -> str | None:
    try:
        line = listeners.connect(endpoint)
    except OSError as error:
        return error.strerror or "no answer"
    with suppress(OSError), line, line.makefile("rb") as stream:
        if len(stream.read(_TRIAL_BYTES)) == _TRIAL_BYTES:
            return None
    return NO_DATA


@remote
def measure(endpoint: Endpoint, seconds: float) -> float:
    """Return the Mb/s that it delivers, or 0 if the stream fails."""
    with suppress(OSError), listeners.connect(endpoint) as line:
        line.sendall(_ENDLESS)
        _receive(line, _WARM_UP_SHARE * seconds)
        return _receive(line, (1 - _WARM_UP_SHARE) * seconds)
    return 0


@remote
def time_round_trip(endpoint: Endpoint) -> float:
    """Return the median in seconds, or the longest that we would wait if the stream fails."""
    with suppress(OSError), listeners.connect(endpoint) as line, line.makefile("rb") as stream:
        stream.read(_TRIAL_BYTES)
        times = []
        for _ in range(_ROUND_TRIPS):
            started = time.monotonic()
            line.sendall(_ECHO)
            stream.read(1)
            times.append(time.monotonic() - started)
        return statistics.median(times)
    return listeners.CONNECT_SECONDS


def _receive(line: socket.socket, seconds: float) -> float:
    block = bytearray(_BLOCK_BYTES)
    started, received = time.monotonic(), 0
    while (taken := time.monotonic() - started) < seconds:
        received += line.recv_into(block)
    return 8e-6 * received / taken
