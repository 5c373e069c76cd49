"""`deterministic=True` as vLLM's batch-invariant mode.

That mode replaces torch's matmul and softmax and sets NCCL's variables for a whole process, with no way back. It would
change what a trainer computes, so it runs only in worker processes.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from infer_engines.backends.vllm import process, speculation
from infer_engines.backends.vllm.support import RELEASES
from infer_engines.errors import UnsupportedError

_CHECKS_ATTENTION = ">=0.20"  # from then on, it chooses an attention backend that is invariant, or refuses
# Some modules read the mode as they are imported, which a forked worker would not do again.
_VARIABLES = {"VLLM_BATCH_INVARIANT": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


def engine_arguments(device: torch.device, options: dict[str, Any]) -> dict[str, Any]:
    """`options` are the caller's other ones."""
    obstacles = {
        f"it needs vllm{_CHECKS_ATTENTION}": not RELEASES.is_in(_CHECKS_ATTENTION),
        "vLLM's speculative decoding would change a seed's answer": speculation.is_on(options),
        "vLLM has no batch-invariant mode on a CPU, where the native backend has": device.type == "cpu",
        "under torchrun it would change the trainer's kernels too, so use replicas or a server": (
            process.is_under_torchrun()
        ),
        'it needs distributed_executor_backend="mp"': options.get("distributed_executor_backend") not in (None, "mp"),
    }
    if why := next(filter(obstacles.get, obstacles), None):
        raise UnsupportedError(f"the vllm backend cannot take deterministic=True: {why}")
    return {"distributed_executor_backend": "mp"}


@contextlib.contextmanager
def for_new_workers() -> Iterator[None]:
    """An engine that computes in this process must never see the variables, so it waits until the block ends."""
    from vllm import envs

    with process.lock, contextlib.ExitStack() as restore:
        restore.callback(envs.enable_envs_cache)
        restore.callback(envs.disable_envs_cache)
        for name in _VARIABLES:
            restore.callback(process.set_variable, name, os.environ.get(name))
        os.environ.update(_VARIABLES)
        envs.disable_envs_cache()  # an earlier engine has left it on
        yield
