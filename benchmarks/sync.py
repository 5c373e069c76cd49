"""The time that `update_weights` takes, beside a plain `copy_` of the same bytes, and the memory that sleep frees.

Each time is the median of several rounds, taken in turn so that all cases meet the same machine.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from infer_engines.backends.native.cpu import matmuls
from swiftlite import InferRequest, RequestConfig, load_engine

ROUNDS = 15
BASELINE = "copy_ of every parameter"


def time_syncs(arguments: argparse.Namespace, folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    model = copy.deepcopy(model).to(arguments.device)  # off the checkpoint's mapped file, as after a step
    model.save_pretrained(folder)
    policy = get_peft_model(copy.deepcopy(model), LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    targets = [parameter.detach().clone() for parameter in model.parameters()]

    @torch.no_grad()
    def plain_copy() -> None:
        for target, parameter in zip(targets, model.parameters(), strict=True):
            target.copy_(parameter)
        targets[-1].sum().item()  # waits for the device

    options = {"share_weights": False, "kv_cache_bytes": 1 << 29}
    private, merging = (load_engine(model, **options) for _ in range(2))
    apart = load_engine(policy, merge_lora=False, **options)
    packing = load_engine(model, pack_weights=matmuls.can_pack_weights(model.device, model.dtype), **options)
    shared = load_engine(model, share_weights=True, kv_cache_bytes=1 << 29)
    cases: dict[str, Callable[[], object]] = {
        BASELINE: plain_copy,
        "private copy": lambda: private.update_weights(model),
        "private copy, with repacking": lambda: packing.update_weights(model),
        "from a checkpoint folder": lambda: private.update_weights(folder),
        "LoRA, merged": lambda: merging.update_weights(policy, merge_lora=True),
        "LoRA, as the default adapter": lambda: apart.update_weights(policy),
        "LoRA, as a named adapter": lambda: private.update_weights(policy, adapter="policy"),
        "shared tensors": lambda: shared.update_weights(model),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, sync in cases.items():
            started = time.perf_counter()
            sync()
            seconds[name].append(time.perf_counter() - started)

    print(f"{arguments.model}: {sum(target.nbytes for target in targets) / 1e6:.0f} MB in {arguments.dtype}\n")
    print(f"{'':32}{'ms':>8}{'vs copy_':>10}")
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:32}{1000 * median:8.1f}{median / medians[BASELINE]:9.2f}x")
    for engine in (private, merging, apart, packing, shared):
        engine.close()


def measure_sleep(arguments: argparse.Namespace) -> None:
    def used_mb() -> float:
        on_cpu = arguments.device == "cpu"
        return (psutil.Process().memory_info().rss if on_cpu else torch.get_device_module().memory_reserved()) / 1e6

    with load_engine(arguments.model, dtype=arguments.dtype, device=arguments.device) as engine:
        prompts = [InferRequest(token_ids=list(range(first, first + 500))) for first in range(8)]
        engine.infer(prompts, RequestConfig(max_tokens=1), use_tqdm=False)
        awake = used_mb()
        print()
        for level in (1, 2):
            engine.sleep(level)
            print(f"sleep({level}) after 4,000 tokens frees {awake - used_mb():.0f} MB in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        time_syncs(arguments, folder)
    measure_sleep(arguments)


if __name__ == "__main__":
    main()
