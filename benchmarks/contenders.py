"""The ways to run a workload. Each takes a model, a device and a dtype, and loads what it needs."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from workloads import Workload, with_lora

from swiftlite import AdapterRequest, InferEngine, InferRequest, InferResponse, RequestConfig, load_engine

Run = Callable[[Workload], int]  # returns the number of tokens that were asked for and written
Contender = Run | contextlib.AbstractContextManager[Run]


def running(contender: Contender) -> contextlib.AbstractContextManager[Run]:
    return contender if isinstance(contender, contextlib.AbstractContextManager) else contextlib.nullcontext(contender)


def native(model: str, device: str, dtype: str, *, shared: bool = False, **options: object) -> Run:
    source = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device) if shared else model
    return partial(run_on, load_engine(source, device=device, dtype=dtype, share_weights=shared, **options))


def native_lora(model: str, device: str, dtype: str, *, shared: bool = False) -> Run:
    tuned = with_lora(AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device))
    engine = load_engine(tuned if shared else model, device=device, dtype=dtype, share_weights=shared)
    if shared:
        return partial(run_on, engine)
    engine.update_weights(tuned, adapter="policy")
    return partial(run_on, engine, adapter_request=AdapterRequest("policy"))


def vllm_backend(model: str, device: str, dtype: str) -> Run:
    return partial(run_on, load_engine(model, "vllm", device=device, dtype=dtype))


def run_on(engine: InferEngine, workload: Workload, adapter_request: AdapterRequest | None = None) -> int:
    engine.flush_cache()
    return sum(response.usage.completion_tokens for response in responses_to(engine, workload, adapter_request))


def responses_to(
    engine: InferEngine, workload: Workload, adapter_request: AdapterRequest | None = None, first_seed: int = 0
) -> list[InferResponse]:
    configs = [
        RequestConfig.for_rollout(n=workload.samples, max_tokens=length, ignore_eos=True, seed=seed)
        for seed, length in enumerate(workload.lengths, first_seed)
    ]
    requests = [InferRequest(token_ids=prompt) for prompt in workload.prompts]
    return engine.infer(requests, configs, use_tqdm=False, adapter_request=adapter_request)


def generate_padded(model: str, device: str, dtype: str) -> Run:
    module = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)

    def run(workload: Workload) -> int:
        prompts, samples, longest = workload.prompts, workload.samples, max(workload.lengths)
        width = max(map(len, prompts))
        input_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": samples}
        output = module.generate(
            input_ids, attention_mask=mask, min_new_tokens=longest, max_new_tokens=longest, **sampling
        ).cpu()
        return sum(samples * min(length, output.shape[1] - width) for length in workload.lengths)

    return run


def generate_by_prompt(model: str, device: str, dtype: str) -> Run:
    padded = generate_padded(model, device, dtype)
    return lambda whole: sum(
        padded(Workload([prompt], [length], whole.samples))
        for prompt, length in zip(whole.prompts, whole.lengths, strict=True)
    )


@contextlib.contextmanager
def generate_batch(model: str, device: str, dtype: str, **settings: object) -> Iterator[Run]:
    """transformers' continuous batching, through the manager behind `generate_batch`, which takes a length for each.

    The first workload sizes it. Later ones find its graphs captured, and its prefix cache filled.
    """
    from transformers import ContinuousBatchingConfig
    from transformers.generation.continuous_batching.utils import WorkloadHints

    module, manager = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device), None

    def start(workload: Workload) -> object:
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": -1}
        sizes = max(map(len, workload.prompts)), max(workload.lengths), len(workload.prompts) * workload.samples
        return module.continuous_batching_context_manager(
            generation_config=GenerationConfig(num_return_sequences=workload.samples, **sampling),
            continuous_batching_config=ContinuousBatchingConfig(return_logprobs=True, **settings),
            workload_hints=WorkloadHints(*sizes),
        )

    def run(workload: Workload) -> int:
        nonlocal manager
        manager = manager or stack.enter_context(start(workload))
        for prompt, length in zip(workload.prompts, workload.lengths, strict=True):
            manager.add_request(prompt, max_new_tokens=length)
        lengths = []
        while len(lengths) < len(workload.prompts) * workload.samples:
            if result := manager.get_result(timeout=1):
                if result.error:
                    raise RuntimeError(f"generate_batch failed: {result.error}")
                lengths.append(len(result.generated_tokens))
            elif not manager.is_running():
                raise RuntimeError("generate_batch has stopped")
        return sum(lengths)

    with contextlib.ExitStack() as stack:
        yield run


def vllm(model: str, device: str, dtype: str) -> Run:
    """Called directly, with the arguments that our backend passes, and text and logprobs as ours has."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    from infer_engines.patching import patches

    patches.apply("vllm-cpu-seeded-chunks")  # or it crashes on these prompts
    on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30} if device == "cpu" else {}
    llm = LLM(model, dtype=dtype, logprobs_mode="processed_logprobs", generation_config="vllm", **on_cpu)

    def run(workload: Workload) -> int:
        llm.reset_prefix_cache()
        settings = [
            SamplingParams(n=workload.samples, max_tokens=length, ignore_eos=True, seed=seed, logprobs=0)
            for seed, length in enumerate(workload.lengths)
        ]
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in workload.prompts], settings, use_tqdm=False)
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    return run


CONTENDERS: dict[str, Callable[[str, str, str], Contender]] = {
    "generate, one padded batch": generate_padded,
    "generate, one call a prompt": generate_by_prompt,
    "generate_batch": generate_batch,
    "vLLM": vllm,
    "native": native,
    "native, shared tensors": partial(native, shared=True),
    "native, LoRA": native_lora,
    "native, shared tensors, LoRA": partial(native_lora, shared=True),
    "native, kernels=False": partial(native, kernels=False),
    "native, shared, kernels=False": partial(native, shared=True, kernels=False),
}
