"""The devices that the same tests run on: a simulated one everywhere, and CUDA where it exists."""

import contextlib
import functools
import types

import pytest
import torch
import torch.distributed as dist


class Simulated:
    name = "sim:0"

    def __init__(self, library):
        torch.ops.load_library(library)
        torch.utils.rename_privateuse1_backend("sim")
        module = types.SimpleNamespace(
            is_available=lambda: True,
            is_initialized=lambda: True,
            current_device=lambda: 0,
            device_count=lambda: 1,
            _is_in_bad_fork=lambda: False,
            manual_seed_all=lambda seed: None,
        )
        torch._register_device_module("sim", module)
        self.controls = torch.ops.simulated

        # Older PyTorch leaves it to the device to let collectives past autograd.
        if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):
            self._library = torch.library.Library("c10d", "IMPL", "AutogradPrivateUse1")
            for name in torch._C._dispatch_get_all_op_names():
                if name.startswith("c10d::"):
                    self._library.impl(name, torch.library.fallthrough_kernel)

    def stall(self, seconds):
        self.controls.stall(seconds)

    def is_busy(self):
        return self.controls.is_busy()

    @contextlib.contextmanager
    def other_stream(self):
        self.controls.use_stream(1)
        try:
            yield
        finally:
            self.controls.use_stream(0)


class Cuda:
    def __init__(self):
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        self.name = f"cuda:{torch.cuda.current_device()}"

    def stall(self, seconds):
        torch.cuda._sleep(int(seconds * 2e9))  # In clock cycles.

    def is_busy(self):
        return not torch.cuda.current_stream().query()

    def other_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())


@functools.cache
def open_device(kind, library):
    """Return the device, and a group made after PyTorch has heard of it."""
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if kind == "simulated" and torch.cuda.is_available():
        pytest.skip("PyTorch supports one kind of accelerator at a time, and CUDA is here")
    device = Cuda() if kind == "cuda" else Simulated(library)
    return device, dist.new_group()
