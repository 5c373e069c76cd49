"""The time that TRL's GRPOTrainer spends generating in a training step, by default and with `trl_rollout`.

The prompts are those of rollout.py, with eight samples each. The time includes the weight sync, and starting the engine
where the hook does that. Every answer has the same length, so that all contenders write the same number of tokens. Each
runs real training steps, in a process of its own.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rollout import SAMPLES, read_chats

CONTENDERS = ("TRL's default", "trl_rollout()", "trl_rollout(private engine)")


def measure(name: str, arguments: argparse.Namespace) -> list[float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback
    from transformers.utils.logging import disable_progress_bar
    from trl import GRPOConfig, GRPOTrainer

    from swiftlite import load_engine
    from swiftlite.rollout import trl_rollout

    seconds = []

    class TimedTrainer(GRPOTrainer):
        def _generate(self, prompts: list) -> tuple:
            started = time.perf_counter()
            generated = super()._generate(prompts)
            seconds.append(time.perf_counter() - started)
            assert {len(ids) for ids in generated[1]} == {arguments.tokens}
            return generated

    disable_progress_bar()
    chats = read_chats(arguments.dataset)
    engine = load_engine(arguments.model, dtype="float32") if "private" in name else None
    with tempfile.TemporaryDirectory() as folder:
        trainer = TimedTrainer(
            model=arguments.model,
            reward_funcs=lambda completions, **columns: [float(len(str(answer))) for answer in completions],
            train_dataset=Dataset.from_dict({"prompt": chats}),
            peft_config=LoraConfig(target_modules="all-linear") if arguments.lora else None,
            rollout_func=None if name == CONTENDERS[0] else trl_rollout(engine),
            args=GRPOConfig(
                output_dir=folder,
                model_init_kwargs={"dtype": "float32"},
                max_steps=arguments.steps,
                num_generations=SAMPLES,
                per_device_train_batch_size=SAMPLES,
                gradient_accumulation_steps=len(chats),
                max_completion_length=arguments.tokens,
                generation_kwargs={"min_new_tokens": arguments.tokens},
                save_strategy="no",
                disable_tqdm=True,
                bf16=False,
            ),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", type=Path, default=Path(__file__).with_name("problems.jsonl"))
    parser.add_argument("--tokens", type=int, default=88, help="an answer; the default is rollout.py's mean")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()

    print(f"{'':30}{'seconds a step':>15}{'vs default':>12}")
    means = {}
    for name in CONTENDERS:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            means[name] = statistics.mean(process.submit(measure, name, arguments).result())
        print(f"{name:30}{means[name]:15.1f}{means[CONTENDERS[0]] / means[name]:11.1f}x", flush=True)


if __name__ == "__main__":
    main()
