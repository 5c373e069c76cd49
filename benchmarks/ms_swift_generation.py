"""The time that ms-swift's GRPO trainer spends generating for one step, by default and with swiftlite's plugin.

The prompts are those of rollout.py, with eight samples each. The trainer's own generation phase is timed, with the
template's work and the weight sync, after one warm-up. Every answer has the same length, so both contenders write the
same number of tokens. Each has a process of its own.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from processes import apart
from workloads import MODEL, SAMPLES, read_chats

CONTENDERS = ("ms-swift's default", "--rollout_backend native")


def fix_length(trainer, tokens: int) -> None:
    """ms-swift has no flag for the least length, so each engine is told in its own way."""
    engine = trainer.engine
    trainer.request_config.max_tokens = tokens
    if hasattr(engine, "settings_of"):
        engine.settings_of = lambda config: type(engine).settings_of(engine, config) | {"min_tokens": tokens}
    else:
        engine.generation_config.min_new_tokens = tokens


def measure(name: str, arguments: argparse.Namespace) -> float:
    from swift.arguments import RLHFArguments
    from swift.pipelines.train import SwiftRLHF

    from swiftlite.integrations.ms_swift import PLUGIN

    chats = read_chats(arguments.dataset)
    rows = [{"messages": chat} for chat in chats for _ in range(arguments.samples)]

    class Timed(SwiftRLHF):
        def train(self, trainer):
            trainer.model.train()
            fix_length(trainer, 2)
            trainer._generate_completions(trainer.to_samples([{"messages": [{"role": "user", "content": "Hi"}]}]))
            trainer.state.global_step += 1
            fix_length(trainer, arguments.tokens)
            samples = trainer.to_samples(rows)
            started = time.perf_counter()
            samples = trainer._generate_completions(samples)
            seconds = time.perf_counter() - started
            assert [len(sample.response_token_ids) for sample in samples] == [arguments.tokens] * len(rows)
            return seconds

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        dataset = Path(folder, "rows.jsonl")
        dataset.write_text("\n".join(map(json.dumps, rows)))
        given = RLHFArguments(
            rlhf_type="grpo",
            model=arguments.model,
            model_type=arguments.model_type,
            template=arguments.template,
            use_hf=True,
            torch_dtype="float32",
            bf16=False,
            fp16=False,
            tuner_type="lora" if arguments.lora else "full",
            beta=0.0,
            per_device_train_batch_size=len(rows),
            num_generations=arguments.samples,
            dataset=[str(dataset)],
            reward_funcs=["format"],
            report_to=["none"],
            output_dir=folder,
            external_plugins=[] if name == CONTENDERS[0] else [str(PLUGIN)],
        )
        return Timed(given).main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--model_type", default="llama")
    parser.add_argument("--template", default="chatml")
    parser.add_argument("--dataset", type=Path, default=Path(__file__).with_name("problems.jsonl"))
    parser.add_argument("--tokens", type=int, default=88, help="an answer; the default is rollout.py's mean")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="a prompt")
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("LOG_LEVEL", "ERROR")

    print(f"{'':30}{'seconds a step':>15}{'vs default':>12}")
    seconds = {}
    for name in CONTENDERS:
        seconds[name] = apart(measure, name, arguments)
        print(f"{name:30}{seconds[name]:15.1f}{seconds[CONTENDERS[0]] / seconds[name]:11.1f}x", flush=True)


if __name__ == "__main__":
    main()
