"""A node's side of the survey: it describes itself, and tries the network."""

import socket

from pytorch_mpi.launch import features, machine, ports, protocol, throughput
from pytorch_mpi.launch.protocol import Message


class Responder:
    def __init__(self) -> None:
        self._listeners: list[socket.socket] = []

    def answer(self, request: Message | None) -> Message | None:
        """Return None for what is no request of the survey."""
        match request:
            case {"describe": [folder, script]}:
                self._listeners = ports.listen()
                numbers = [listener.getsockname()[1] for listener in self._listeners]
                described = machine.describe(folder, script)._asdict()
                return {"protocol": protocol.VERSION, "machine": described, "ports": numbers}
            case {"connect": endpoints}:
                return {"obstacles": ports.try_all([tuple(each) for each in endpoints])}
            case {"offer": address}:
                return {"port": throughput.offer(address)}
            case {"measure": [address, port, seconds]}:
                return {"rate": throughput.measure(address, port, seconds)}
            case {"feature": feature}:
                return {"has": features.has(feature)}
        return None

    def close(self) -> None:
        """Leave the ports to the job."""
        for listener in self._listeners:
            listener.close()
