"""The least time that a workload can take on this machine, from its fastest matmul and its fastest read of memory."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
import transformers
from workloads import Workload

from infer_engines import devices
from infer_engines.backends.native.cpu import matmuls
from infer_engines.backends.native.cpu.build import KernelUnavailableError
from infer_engines.backends.native.cpu.kernels import Kernels


@dataclass(frozen=True)
class Work:
    flops: float
    bytes: float  # read from memory


@dataclass(frozen=True)
class Machine:
    flops: float  # a second
    bytes: float

    @classmethod
    def measure(cls, device_name: str, dtype_name: str, scale: float = 1) -> "Machine":
        """By whichever of torch, oneDNN and our kernel does best, so that the limit is never flattering."""
        device, dtype = devices.resolve_device(device_name), getattr(torch, dtype_name)
        ways = [(torch.nn.functional.linear, torch.clone), (matmuls.transposed, torch.clone)]
        if matmuls.can_pack_weights(device, dtype):
            ways.append((matmuls.onednn, matmuls.pack_weight))
        with contextlib.suppress(KernelUnavailableError):
            ways += [(Kernels(dtype).linear, torch.clone)] if device.type == "cpu" else []

        def best_seconds(rows: int, columns: int, depth: int) -> float:
            x, weight = (torch.rand(size, depth, device=device, dtype=dtype) for size in (rows, columns))
            return min(fastest(partial(matmul, x, form(weight), None), device) for matmul, form in ways)

        # On a GPU they are so large that the launch and the wait do not count.
        side, rows = (int(size * scale) for size in ((1024, 2**18) if device.type == "cpu" else (8192, 2**20)))
        flops = 2 * side**3 / best_seconds(side, side, side)
        seconds = best_seconds(1, rows, 1024)
        weight = torch.ones(rows, 1024, device=device, dtype=dtype)
        return cls(flops, weight.nbytes / min(seconds, fastest(weight.view(torch.float32).sum, device)))

    def seconds_for(self, work: Work) -> float:
        return max(work.flops / self.flops, work.bytes / self.bytes)


def fastest(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(15):
        started = time.perf_counter()
        work()
        devices.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


class Model:
    """What its steps cost. A recurrent layer's state counts as free, and so do experts beyond one token's own."""

    def __init__(self, config: transformers.PretrainedConfig, dtype: str) -> None:
        with torch.device("meta"):
            module = transformers.AutoModelForCausalLM.from_config(config)
        self._head = module.get_output_embeddings().weight.numel()
        self._body = module.num_parameters(exclude_embeddings=True) - (0 if config.tie_word_embeddings else self._head)
        if top_k := getattr(config, "num_experts_per_tok", 0):
            experts = [weight for name, weight in module.named_parameters() if ".experts." in name and weight.ndim == 3]
            self._body -= sum(weight[top_k:].numel() for weight in experts)
        attending = config.num_hidden_layers - (getattr(config, "layer_types", None) or []).count("linear_attention")
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self._per_key = 2 * attending * config.num_attention_heads * head_dim  # products, for one query
        self._per_cached = 2 * attending * kv_heads * head_dim  # elements
        self._itemsize = getattr(torch, dtype).itemsize

    def step(self, contexts: list[int], sampled: int, cached: int) -> Work:
        """`contexts` has the number of keys that each computed token sees. `cached` tokens come from the KV cache."""
        products = self._body * len(contexts) + self._head * sampled + self._per_key * sum(contexts)
        return Work(2 * products, (self._body + self._head + self._per_cached * cached) * self._itemsize)

    def steps(self, workload: Workload) -> Iterator[Work]:
        """One prefill, and then all unfinished answers in each step. What they share is computed and read once."""
        prompts = [*map(tuple, workload.prompts)]
        yield self.step([*map(len, _prefixes(frozenset(prompts)))], len({*prompts}), 0)
        for written in range(1, max(workload.lengths)):
            running = [prompt for prompt, length in zip(prompts, workload.lengths, strict=True) if length > written]
            contexts = [len(prompt) + written for prompt in running] * workload.samples
            cached = len(_prefixes(frozenset(running))) + (written - 1) * len(contexts)
            yield self.step(contexts, len(contexts), cached)


@cache
def _prefixes(prompts: frozenset[tuple[int, ...]]) -> set[tuple[int, ...]]:
    return {prompt[:end] for prompt in prompts for end in range(1, len(prompt) + 1)}


def roofline_seconds(machine: Machine, steps: Iterable[Work]) -> float:
    """For any schedule: all the arithmetic or all the reading, whichever takes longer."""
    flops, reads = zip(*((step.flops, step.bytes) for step in steps), strict=True)
    return machine.seconds_for(Work(sum(flops), sum(reads)))


def stepwise_seconds(machine: Machine, steps: Iterable[Work]) -> float:
    """For answers that all start at once, where a full step's arithmetic cannot hide an empty one's reading."""
    return sum(map(machine.seconds_for, steps))
