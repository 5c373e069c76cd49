"""Stands in for a device's free memory, and has a CPU size its KV cache as an accelerator does."""

from dataclasses import dataclass

from infer_engines import devices


@dataclass
class Memory:
    free: int  # with the engine's cache freed
    allocated: int = 0


def stub_memory(monkeypatch, free, *, accelerator=True):
    memory = Memory(free)
    monkeypatch.setattr(devices, "free_bytes", lambda device: memory.free)
    monkeypatch.setattr(devices, "allocated_bytes", lambda device: memory.allocated)
    monkeypatch.setattr(devices, "is_accelerator", lambda device: accelerator)
    return memory
