"""Real vLLM, with its worker in another process."""

from dataclasses import replace

from tests.backends.vllm.target import IN_PROCESS

TARGETS = [replace(IN_PROCESS, options=IN_PROCESS.options | {"distributed_executor_backend": "mp"})]
