"""The host's work for each token of a rollout, with the forward pass stubbed: what a GPU would have to wait for.

    python benchmarks/host.py --against ../an-older-checkout

Times are CPU time, from the first step in which all sequences decode until the responses are back. Steps take the
graphs' path, and a replay does nothing. The sampler is real, with 256 logits a row. Drawing from those is the
device's work, so it is shown apart. That flatters a checkout which makes the draw's noise on the host.
"""

import argparse
import gc
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from processes import apart

VOCAB_SIZE = 256
SAMPLES = 8
PARTS = ("scheduling", "packing", "sampling", "rest of the backend", "text and responses", "garbage collection")


class Clock:
    """Gives the time of a thread to the innermost part that is running on it."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.longest_collection = 0.0
        self._threads = threading.local()

    def enter(self) -> None:
        vars(self._threads).setdefault("stack", []).append([time.thread_time(), 0.0])

    def leave(self, part: str) -> float:
        started, inner = (stack := self._threads.stack).pop()
        spent = time.thread_time() - started
        self.seconds[part] += spent - inner
        if stack:
            stack[-1][1] += spent
        return float(spent)

    def watch(self, part: str, owner: type, *names: str) -> None:
        """Checkouts differ, so the owner needs only one of the methods."""

        def timed(function: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*arguments: Any, **options: Any) -> Any:
                self.enter()
                try:
                    return function(*arguments, **options)
                finally:
                    self.leave(part)

            return wrapper

        found = [name for name in names if name in vars(owner)]
        assert found, f"{owner.__name__} has none of {names}"
        for name in found:
            wrapper = timed(getattr(owner, name))
            setattr(owner, name, staticmethod(wrapper) if isinstance(vars(owner)[name], staticmethod) else wrapper)

    def on_collection(self, phase: str, info: object) -> None:
        if phase == "start":
            self.enter()
        else:
            self.longest_collection = max(self.longest_collection, self.leave("garbage collection"))


def stubbed_engine(sequences: int, length: int, **options: Any) -> Any:
    import tokenizers
    import torch
    import transformers

    from infer_engines import registry
    from infer_engines.backends.native import backend
    from infer_engines.backends.native.cpu.recorder import CpuRecorder
    from swiftlite import load_engine

    # A byte-level vocabulary of words. The last two tokens are the halves of a character.
    tokens = ["<eos>", "a", *(f"\u0120word{number}" for number in range(VOCAB_SIZE - 4)), "\xc3", "\xa9"]
    words = tokenizers.Tokenizer(tokenizers.models.BPE({token: rank for rank, token in enumerate(tokens)}, []))
    words.decoder = tokenizers.decoders.ByteLevel()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, max_position_embeddings=length, eos_token_id=0, **sizes)
    if hasattr(backend, "load"):  # an old checkout, which finds its backends only once it is installed
        registry._find_backend = lambda name: backend.load
    CpuRecorder.largest_batch = sequences
    engine = load_engine(
        transformers.LlamaForCausalLM(config).requires_grad_(False),
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>"),
        device="cpu",
        max_num_seqs=sequences,
        kv_cache_bytes=2 * sequences * length * 256,  # twice what the keys and values take
        graphs=True,
        **options,
    )

    def forward(self: object, logits_to_keep: Any, **inputs: object) -> Any:
        rows = logits_to_keep if isinstance(logits_to_keep, int) else len(logits_to_keep)
        return transformers.modeling_outputs.CausalLMOutput(logits=torch.zeros(1, rows, VOCAB_SIZE))

    def capture(self: object, step: Callable[[], None]) -> Callable[[], None]:
        step()
        return lambda: None

    transformers.LlamaForCausalLM.forward, CpuRecorder.capture = forward, capture
    return engine


def measure(checkout: Path, arguments: argparse.Namespace) -> dict[str, float]:
    sys.path.insert(0, str(checkout))
    import torch
    from workloads import random_ids

    import infer_engines
    from infer_engines.backends.native.backend import NativeBackend
    from infer_engines.backends.native.scheduler import Scheduler
    from infer_engines.sampling.sampler import Sampler
    from swiftlite import InferRequest, RequestConfig

    assert Path(infer_engines.__file__).is_relative_to(checkout), f"{checkout} is not a checkout"
    torch.set_num_threads(1)
    prompt_tokens = max(arguments.context - arguments.answer // 2, 1)
    options = {"overlap": True} if "drain" in vars(NativeBackend) else {}  # as on a GPU
    engine = stubbed_engine(arguments.sequences, prompt_tokens + arguments.answer, **options)
    from infer_engines.backends.native import graphs

    clock, step, tokens, started = Clock(), NativeBackend.step, 0, 0.0

    def counted_step(self: NativeBackend) -> list[Any]:
        nonlocal tokens, started
        outputs = step(self)
        tokens += len(outputs)
        if not started and len(outputs) == arguments.sequences:
            tokens, started, clock.longest_collection = 0, time.process_time(), 0.0
            clock.seconds.clear()
        return outputs

    clock.watch("scheduling", Scheduler, "schedule")
    clock.watch("packing", getattr(graphs, "runner", graphs).GraphRunner, "run")
    clock.watch("sampling", Sampler, "advance", "launch", "read")
    if kernels := sys.modules.get("infer_engines.backends.native.cpu.sampling"):
        clock.watch("drawing", kernels.CpuSampling, "draw")
    else:
        clock.watch("drawing", Sampler, "_choose")
    clock.watch("rest of the backend", NativeBackend, "step")
    step, NativeBackend.step = NativeBackend.step, counted_step

    samples = min(SAMPLES, arguments.sequences)
    prompts = [
        [1 + each % 250 for each in random_ids(prompt_tokens, seed)] for seed in range(arguments.sequences // samples)
    ]
    requests = [InferRequest(token_ids=prompt) for prompt in prompts]
    config = RequestConfig.for_rollout(
        n=samples, max_tokens=arguments.answer, ignore_eos=True, seed=0, stop=arguments.stop
    )
    gc.collect()
    gc.callbacks.append(clock.on_collection)
    if arguments.stream:
        with ThreadPoolExecutor(len(requests)) as readers:
            list(readers.map(lambda request: sum(1 for _ in engine.stream(request, config)), requests))
    else:
        engine.infer(requests, config, use_tqdm=False)
    total = time.process_time() - started
    gc.callbacks.remove(clock.on_collection)
    engine.close()
    assert started, "the sequences never all ran together: give a longer --answer"
    clock.seconds["text and responses"] = total - clock.seconds.total()
    figures = {f"{part}, µs a token": 1e6 * clock.seconds[part] / tokens for part in PARTS}
    return figures | {
        "all, µs a token": sum(figures.values()),
        "drawing, left out, µs a token": 1e6 * clock.seconds["drawing"] / tokens,
        "longest collection, ms": 1e3 * clock.longest_collection,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, nargs="+", default=[], help="other checkouts, measured in turn")
    parser.add_argument("--sequences", type=int, default=256, help=f"in groups of {SAMPLES}")
    parser.add_argument("--context", type=int, default=2000, help="a sequence's length half way through its answer")
    parser.add_argument("--answer", type=int, default=500)
    parser.add_argument("--stop", nargs="+", help="stop strings")
    parser.add_argument("--stream", action="store_true", help="with a thread that reads each request's chunks")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    checkouts = [path.resolve() for path in (Path(__file__).parents[1], *arguments.against)]
    rounds = [[apart(measure, checkout, arguments) for checkout in checkouts] for _ in range(arguments.rounds)]
    medians = [
        {name: statistics.median(run[name] for run in runs) for name in runs[0]} for runs in zip(*rounds, strict=True)
    ]
    print(f"{'':34}" + "".join(f"{checkout.name:>14}" for checkout in checkouts))
    for name in medians[0]:
        print(f"{name:34}" + "".join(f"{figures[name]:14.1f}" for figures in medians))
    ours, *others = (figures["all, µs a token"] for figures in medians)
    for checkout, theirs in zip(checkouts[1:], others, strict=True):
        print(f"This checkout takes {ours / theirs:.0%} of the time of {checkout.name}.")


if __name__ == "__main__":
    main()
