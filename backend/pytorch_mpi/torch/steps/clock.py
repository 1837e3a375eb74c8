"""Tells the time as a device sees it, since the host runs ahead of a GPU."""

import time

import torch


class Moment:
    """When the device has done all that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._on_host, self._event = time.perf_counter(), None
        self._device = device
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def has_come(self) -> bool:
        return self._event is None or bool(self._event.query())

    def __sub__(self, earlier: "Moment") -> float:
        if self._event is None or earlier._event is None or self._device != earlier._device:
            return self._on_host - earlier._on_host
        self._event.synchronize()
        earlier._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000
