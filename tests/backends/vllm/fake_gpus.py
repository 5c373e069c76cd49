"""Stands in for CUDA's IPC and for NCCL, under vLLM's real weight-transfer engines. `install` runs in each process."""

import types

import torch


class Communicator:
    """NCCL's broadcast, over the store on which vLLM's processes meet."""

    disabled = False

    def __init__(self, group, device):
        self._group = group

    def broadcast(self, tensor, src, stream):
        tensor.copy_(self._group.broadcast_obj(tensor.clone(), src))

    def destroy(self):
        del self._group


def reduce_tensor(tensor):
    """As many arguments as a CUDA handle has up to its device, which the receiver replaces."""
    return None, (tensor, *[None] * 6)


def install(worker=None, set_attribute=setattr):
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.weight_transfer import ipc_engine

    def properties(index):
        return types.SimpleNamespace(uuid=f"GPU-{index if worker is None else worker.rank}")

    set_attribute(pynccl, "PyNcclCommunicator", Communicator)
    set_attribute(ipc_engine, "rebuild_cuda_tensor", lambda tensor, *_: tensor)
    set_attribute(torch.accelerator, "current_device_index", lambda: 0)
    set_attribute(torch.cuda, "get_device_properties", properties)
    set_attribute(torch.cuda, "device_count", lambda: 2)
    set_attribute(torch.cuda, "current_stream", lambda: None)
    set_attribute(torch.cuda, "ipc_collect", lambda: None)


def refuse_next_load(worker):
    model = type(worker.get_model())
    load_weights = model.load_weights

    def refusing(self, weights):
        model.load_weights = load_weights
        raise MemoryError("no room")

    if worker.rank == 1:
        model.load_weights = refusing
