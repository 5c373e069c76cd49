"""How buckets of weights reach vLLM's workers."""

from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from infer_engines import devices
from infer_engines.backends.vllm import worker
from infer_engines.backends.vllm.driver import Driver
from infer_engines.weights.transfer.grouping import Tensors

_LOOPBACK = "127.0.0.1"


class Transfer:
    """As arguments of a call: the tensors themselves in this process, and copies through host memory to another."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def start(self) -> None:
        if not self._driver.loads_in_place:
            self._driver.on_workers(worker.start_reload)

    def send(self, bucket: Tensors) -> None:
        if not self._driver.is_in_process:
            bucket = {name: tensor.cpu() for name, tensor in bucket.items()}
        self._driver.on_workers(worker.load_bucket, bucket)

    def finish(self) -> None:
        """Also called after a failure, so that the model gets its tensors back."""
        if not self._driver.loads_in_place:
            self._driver.on_workers(worker.finish_reload)

    def close(self) -> None:
        pass


class _OnDevice(Transfer):
    """Through vLLM's own weight-transfer API."""

    def start(self) -> None:
        self._driver.on_workers(worker.call, "start_weight_update")

    def finish(self) -> None:
        self._driver.on_workers(worker.call, "finish_weight_update")


class Ipc(_OnDevice):
    """Each worker maps a copy that this process has put on the worker's GPU."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        visible = {worker.gpu_id(index): index for index in range(torch.cuda.device_count())}
        self._gpus = {gpu: _gpu(visible[gpu]) for gpu in driver.on_workers(worker.own_gpu)}
        driver.on_workers(worker.call, "init_weight_transfer_engine", {})

    def send(self, bucket: Tensors) -> None:
        copies = [{gpu: tensor.to(device) for gpu, device in self._gpus.items()} for tensor in bucket.values()]
        for device in self._gpus.values():
            devices.synchronize(device)
        handles = [{gpu: reduce_tensor(tensor)[1] for gpu, tensor in each.items()} for each in copies]
        self._driver.on_workers(worker.receive_bucket, _metadata(bucket) | {"ipc_handles": handles})

    def finish(self) -> None:
        super().finish()
        torch.cuda.ipc_collect()


class Broadcast(_OnDevice):
    """By NCCL or HCCL, from a device that no worker is on."""

    def __init__(self, driver: Driver) -> None:
        from vllm.utils.network_utils import get_open_port

        super().__init__(driver)
        size = driver.config.parallel_config.world_size + 1
        rendezvous = {"master_address": _LOOPBACK, "master_port": get_open_port(), "world_size": size}
        on_workers = worker.call, "init_weight_transfer_engine", rendezvous | {"rank_offset": 1}
        self._group = driver.on_workers_during(lambda: _join_as_sender(rendezvous, driver.device), *on_workers)

    def send(self, bucket: Tensors) -> None:
        device = self._driver.device
        tensors = [tensor.to(device).contiguous() for tensor in bucket.values()]  # may fail, so before they wait

        def broadcast() -> None:
            for tensor in tensors:
                self._group.broadcast(tensor, src=0, stream=devices.current_stream(device))

        self._driver.on_workers_during(broadcast, worker.receive_bucket, _metadata(bucket))
        devices.synchronize(device)

    def close(self) -> None:
        # HCCL's is called `close`. Older communicators have neither, and end with the process.
        if end := getattr(self._group, "destroy", None) or getattr(self._group, "close", None):
            end()


def transfer_for(driver: Driver) -> Transfer:
    config = getattr(driver.config, "weight_transfer_config", None)
    if config is None:
        return Transfer(driver)
    return Ipc(driver) if config.backend == "ipc" else Broadcast(driver)


def _gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def _metadata(bucket: Tensors) -> dict[str, Any]:
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


def _join_as_sender(rendezvous: dict[str, Any], device: torch.device) -> Any:
    if device.type == "npu":
        from vllm_ascend.distributed.weight_transfer.hccl_engine import HCCLWeightTransferEngine

        return HCCLWeightTransferEngine._stateless_init_process_group(**rendezvous, rank=0, device=device.index)  # noqa: SLF001
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

    if hasattr(NCCLWeightTransferEngine, "trainer_init"):
        return NCCLWeightTransferEngine.trainer_init(rendezvous)
    from vllm.distributed.weight_transfer.nccl_common import trainer_init

    return trainer_init(rendezvous)
