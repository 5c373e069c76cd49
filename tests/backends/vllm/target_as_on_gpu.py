"""Real vLLM as it runs on a GPU: scheduling a step ahead, and with sleep.

Its CPU worker ignores sleep, so the memory pool is faked: what a GPU would unmap becomes NaN.
"""

from dataclasses import replace

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker

from infer_engines.backends.vllm.driver import Driver
from swiftlite import Capability
from tests.backends.vllm.target import IN_PROCESS


class SleepingWorker(CPUWorker):
    asleep = frozenset()

    def sleep(self, level=1):
        model = self.get_model()
        slots = [
            slot
            for layer in model.modules()
            for slots in ("lora_a_stacked", "lora_b_stacked")
            for slot in getattr(layer, slots, ())
        ]
        self.offloaded = [
            (tensor, tensor.clone() if level == 1 else torch.full_like(tensor, torch.nan))
            for tensor in [*model.parameters(), *slots]
        ]
        for tensor in [*model.parameters(), *slots, *self.model_runner.kv_caches]:
            tensor.data.fill_(torch.nan)
        self.asleep = frozenset({"weights", "kv_cache"})

    def wake_up(self, tags=None):
        if "weights" in tags:
            for tensor, kept in self.offloaded:
                tensor.data.copy_(kept)
        if "kv_cache" in tags:
            for cache in self.model_runner.kv_caches:
                cache.zero_()
        self.asleep -= set(tags)

    def execute_model(self, *arguments):
        assert not self.asleep
        return super().execute_model(*arguments)


def scheduling_ahead(driver, arguments, configure=Driver._configure):
    config = configure(driver, arguments)
    config.scheduler_config.async_scheduling = True  # the CPU platform turns it off
    return config


Driver._configure = scheduling_ahead
type(current_platform).is_sleep_mode_available = lambda self: True

TARGETS = [
    replace(
        IN_PROCESS,
        required=IN_PROCESS.required | {Capability.SLEEP},
        options=IN_PROCESS.options | {"worker_cls": f"{__name__}.SleepingWorker"},
    )
]
