"""Stands in for `torch.npu`, with four devices."""

import contextlib
import threading

import torch

TOTAL = 64 << 30


class Npus:
    """As in torch_npu, each thread starts on device 0, and a query that names no device goes to the current one."""

    def __init__(self):
        self.free = [TOTAL // 2] * 4
        self.asked = []
        self.generators = [torch.Generator() for _ in self.free]
        self._thread = threading.local()

    def is_available(self):
        return True

    def device_count(self):
        return len(self.free)

    def current_device(self):
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self._thread.index = device if isinstance(device, int) else device.index

    @contextlib.contextmanager
    def device(self, device):
        previous = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(previous)

    def mem_get_info(self):
        self.asked.append(self.current_device())
        return self.free[self.current_device()], TOTAL

    def current_stream(self, device):
        return f"the default stream of {device}"

    def stream(self, stream):
        return contextlib.nullcontext()

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        """`torch.manual_seed` calls it."""
        for generator in self.generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device):
        return self.generators[device.index].get_state()

    def set_rng_state(self, state, device):
        self.generators[device.index].set_state(state)

    def get_rng_state_all(self):
        return [generator.get_state() for generator in self.generators]

    def set_rng_state_all(self, states):
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)
