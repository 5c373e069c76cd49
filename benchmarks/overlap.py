"""The share of a rollout in which a fake device is idle, with and without overlap.

    python benchmarks/overlap.py --against ../an-older-checkout

The engine is that of host.py, and its forward pass takes `--step-ms` on a simulated device. The host's clock is the CPU
time of the engine's thread plus its waits for that device. It counts from the first step in which all sequences decode.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from host import SAMPLES, stubbed_engine
from processes import apart


class Device:
    """Runs its queue in order."""

    def __init__(self) -> None:
        self.free_at = self.busy = self._waited = 0.0

    @property
    def now(self) -> float:
        return time.thread_time() + self._waited

    def launch(self, seconds: float) -> None:
        self.free_at = max(self.free_at, self.now) + seconds
        self.busy += seconds

    def wait_until(self, moment: float) -> None:
        self._waited += max(moment - self.now, 0)


def after(owner: Any, name: str, action: Callable[..., object]) -> None:
    function = getattr(owner, name)

    def followed(*arguments: Any) -> Any:
        result = function(*arguments)
        action(*arguments)
        return result

    setattr(owner, name, followed)


def measure(checkout: Path, options: dict[str, bool], arguments: argparse.Namespace) -> tuple[float, int]:
    """The idle share, and a hash of the answers."""
    sys.path.insert(0, str(checkout))
    import torch
    from workloads import random_ids

    from infer_engines import devices
    from infer_engines.backends.native.worker import ModelWorker
    from infer_engines.sampling import sampler
    from swiftlite import InferRequest, RequestConfig

    assert Path(devices.__file__).is_relative_to(checkout), f"{checkout} is not a checkout"
    torch.set_num_threads(1)
    prompt_tokens = max(arguments.context - arguments.answer // 2, 1)
    engine = stubbed_engine(arguments.sequences, prompt_tokens + arguments.answer, **options)
    device, starts, ready_at = Device(), list[tuple[float, float]](), dict[object, float]()

    def launch(worker: object, adapter: object, spans: list[object], step: object) -> None:
        device.launch(arguments.step_ms / 1000)
        if len(spans) == arguments.sequences:
            starts.append((device.free_at, device.busy))

    after(ModelWorker, "execute", launch)
    if hasattr(devices, "Download"):
        after(devices.Download, "__init__", lambda download, tensor: ready_at.update({download: device.free_at}))
        after(devices.Download, "wait", lambda download: device.wait_until(ready_at.pop(download)))
    else:  # an older checkout, which reads its ids there
        report = sampler.report
        sampler.report = lambda *given: (device.wait_until(device.free_at), report(*given))[1]

    samples = min(SAMPLES, arguments.sequences)
    prompts = [random_ids(prompt_tokens, seed) for seed in range(arguments.sequences // samples)]
    requests = [InferRequest(token_ids=[1 + each % 250 for each in prompt]) for prompt in prompts]
    config = RequestConfig.for_rollout(n=samples, max_tokens=arguments.answer, ignore_eos=True, seed=0)
    responses = engine.infer(requests, config, use_tqdm=False)
    engine.close()
    assert len(starts) > 1, "the sequences never all ran together: give a longer --answer"
    elapsed, busy = (last - first for first, last in zip(starts[0], starts[-1], strict=True))
    return 1 - busy / elapsed, hash(tuple(tuple(choice.token_ids) for each in responses for choice in each.choices))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, nargs="+", default=[], help="other checkouts, with their defaults")
    parser.add_argument("--step-ms", type=float, default=20, help="20 reads 60 GB at 3 TB/s")
    parser.add_argument("--sequences", type=int, default=256, help=f"in groups of {SAMPLES}")
    parser.add_argument("--context", type=int, default=2000, help="a sequence's length half way through its answer")
    parser.add_argument("--answer", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    here = Path(__file__).resolve().parents[1]
    contenders = {f"overlap={overlap}": (here, {"overlap": overlap}) for overlap in (True, False)}
    contenders |= {path.resolve().name: (path.resolve(), {}) for path in arguments.against}
    answers = set()
    for name, (checkout, options) in contenders.items():
        runs = [apart(measure, checkout, options, arguments) for _ in range(arguments.rounds)]
        answers |= {answer for _, answer in runs}
        print(f"{name:20} idle {statistics.median(idle for idle, _ in runs):.1%}")
    print("The answers are the same." if len(answers) == 1 else "The answers differ.")


if __name__ == "__main__":
    main()
