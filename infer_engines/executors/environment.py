"""The environment variables of a worker's process. They are read as torch is imported, so this file imports none."""

import os
import socket

VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}

_OF_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def is_of_torchrun(name: str) -> bool:
    """With such a variable, a library would take a worker for one of the trainer's ranks."""
    return name.startswith(_OF_TORCHRUN)


def prepare_replica() -> None:
    for name in [*filter(is_of_torchrun, os.environ)]:
        del os.environ[name]
    if npus := _visible("npu"):  # Ray lists them in any order, and CANN sees none unless they ascend
        os.environ[VISIBLE_DEVICES["npu"]] = ",".join(sorted(npus, key=int))


def physical_device(kind: str, index: int) -> str:
    """The same name in every process that has this device, under whichever index."""
    visible = _visible(kind)
    return f"{socket.gethostname()}/{kind}:{visible[index] if visible else index}"


def assigned_devices() -> set[str]:
    """The physical devices to which this process is limited."""
    return {physical_device(kind, index) for kind in VISIBLE_DEVICES for index in range(len(_visible(kind)))}


def _visible(kind: str) -> list[str]:
    return os.environ.get(VISIBLE_DEVICES[kind], "").replace(",", " ").split()
