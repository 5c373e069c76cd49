"""The backend on vLLM 0.7.3, for the conformance suite.

Its engine, scheduler, model, loader, LoRA and sampler are real. The native kernels are ours, and since its CPU worker
cannot sleep, the GPU worker's real methods run over a faked memory pool, in which what a GPU would unmap becomes NaN.
"""

import pytest
import torch
from vllm import EngineArgs
from vllm.model_executor.models import registry
from vllm.worker import worker as gpu_worker
from vllm.worker.cpu_worker import CPUWorker

from swiftlite import Capability
from tests.conformance.targets import CORE, TRAINER_OPTIONS, Target


class Pool:
    def __init__(self, worker):
        model = worker.get_model()
        slots = [getattr(layer, f"lora_{side}_stacked", ()) for layer in model.modules() for side in "ab"]
        self.tagged = {
            "weights": [*model.parameters(), *model.buffers(), *(slot for stack in slots for slot in stack)],
            "kv_cache": worker.cpu_cache[0],
        }

    def get_instance(self):
        return self

    def sleep(self, offload_tags):
        self.offloaded = [(tensor, tensor.clone()) for tag in offload_tags for tensor in self.tagged[tag]]
        for tensor in [*self.tagged["weights"], *self.tagged["kv_cache"]]:
            tensor.data.fill_(torch.nan)

    def wake_up(self):
        for tensor, kept in self.offloaded:
            tensor.data.copy_(kept)


class SleepingWorker(CPUWorker):
    def sleep(self, level):
        self.pool = Pool(self)
        self._as_on_a_gpu(gpu_worker.Worker.sleep, level)

    def wake_up(self):
        self._as_on_a_gpu(gpu_worker.Worker.wake_up)

    def _as_on_a_gpu(self, method, *arguments):
        with pytest.MonkeyPatch.context() as fake:
            fake.setattr(gpu_worker, "CuMemAllocator", self.pool)
            fake.setattr(torch.cuda, "mem_get_info", lambda: (0, 0))
            method(self, *arguments)


def _allowing_sleep(arguments, create=EngineArgs.create_model_config):
    config = create(arguments)
    config.enable_sleep_mode = arguments.worker_cls == WORKER
    return config


WORKER = f"{__name__}.SleepingWorker"
EngineArgs.create_model_config = _allowing_sleep
registry._run_in_subprocess = lambda inspect: inspect()  # as in tests/backends/vllm/target.py

OPTIONS = {"num_gpu_blocks_override": 2048}

TARGETS = [
    Target(
        "vllm",
        CORE | TRAINER_OPTIONS | {Capability.ADAPTERS, Capability.WEIGHT_READ_BACK, Capability.SLEEP},
        options=OPTIONS | {"enable_lora": True, "worker_cls": WORKER},
        raw_options={
            "logprobs_mode": "raw_logprobs"
        },  # it refuses them, so the suite leaves out the tests that need them
        scores_at_any_temperature=False,
        shares_our_sampler=False,
        masks_need_top_k=True,
    )
]
