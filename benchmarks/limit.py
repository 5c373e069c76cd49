"""The least time that a workload can take on this machine, from its fastest matmul and its fastest read of memory."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from workloads import Workload

from infer_engines import devices
from infer_engines.backends.native.cpu import matmuls
from infer_engines.backends.native.cpu.build import KernelUnavailableError
from infer_engines.backends.native.cpu.kernels import Kernels


@dataclass(frozen=True)
class Machine:
    flops: float  # a second
    bytes: float

    @classmethod
    def measure(cls, device_name: str, dtype_name: str) -> "Machine":
        """By whichever of torch, oneDNN and our kernel does best, so that the limit is never flattering."""
        device, dtype = devices.resolve_device(device_name), getattr(torch, dtype_name)
        ways = [(torch.nn.functional.linear, torch.clone), (matmuls.transposed, torch.clone)]
        if matmuls.can_pack_weights(device, dtype):
            ways.append((matmuls.onednn, matmuls.pack_weight))
        with contextlib.suppress(KernelUnavailableError):
            ways += [(Kernels(dtype).linear, torch.clone)] if device.type == "cpu" else []

        def best_seconds(rows: int, columns: int, depth: int) -> float:
            x, weight = (torch.rand(size, depth, device=device).to(dtype) for size in (rows, columns))
            return min(fastest(partial(matmul, x, form(weight), None), device) for matmul, form in ways)

        side = 1024 if device.type == "cpu" else 8192
        return cls(2 * side**3 / best_seconds(side, side, side), 2**28 * dtype.itemsize / best_seconds(1, 2**18, 1024))


def fastest(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(15):
        started = time.perf_counter()
        work()
        devices.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def least_seconds(machine: Machine, model: str, dtype: str, workload: Workload) -> float:
    """All the arithmetic at the matmul's rate, or the weights read once for each step, whichever takes longer."""
    config = transformers.AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config)
    head = module.get_output_embeddings().weight.numel()
    body = module.num_parameters(exclude_embeddings=True) - (0 if config.tie_word_embeddings else head)
    if top_k := getattr(config, "num_experts_per_tok", 0):  # a token reads only those that it chooses
        experts = [weight for name, weight in module.named_parameters() if ".experts." in name and weight.ndim == 3]
        body -= sum(weight[top_k:].numel() for weight in experts)
    attending = config.num_hidden_layers - (getattr(config, "layer_types", None) or []).count("linear_attention")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    # The number of keys that each computed token reads. A prefix that prompts share counts once.
    prefixes = {tuple(prompt[:end]) for prompt in workload.prompts for end in range(1, len(prompt) + 1)}
    pairs = zip(workload.prompts, workload.lengths, strict=True)
    decoded = [len(prompt) + step for prompt, length in pairs for step in range(1, length)] * workload.samples
    contexts = [*map(len, prefixes), *decoded]
    attention = 2 * attending * config.num_attention_heads * head_dim * sum(contexts)
    flops = 2 * (body * len(contexts) + head * (len(decoded) + len(workload.prompts)) + attention)
    weight_bytes = (body + head) * getattr(torch, dtype).itemsize
    return max(flops / machine.flops, max(workload.lengths) * weight_bytes / machine.bytes)
