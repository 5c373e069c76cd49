"""The time that TRL's GRPOTrainer spends generating for one step, by default and with `trl_rollout`.

The prompts are those of rollout.py, with eight samples each. The trainer's own generation phase is timed, weight sync
included, after one warm-up. Every answer has the same length, so all contenders write the same number of tokens. Each
has a process of its own.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from workloads import SAMPLES, read_chats

CONTENDERS = ("TRL's default", "trl_rollout()", "trl_rollout(private engine)")


def measure(name: str, arguments: argparse.Namespace) -> float:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers.utils.logging import disable_progress_bar
    from trl import GRPOConfig, GRPOTrainer

    from swiftlite import load_engine
    from swiftlite.rollout import trl_rollout

    disable_progress_bar()
    warnings.filterwarnings("ignore", "You are using 'rollout_func'")
    chats = read_chats(arguments.dataset)
    engine = load_engine(arguments.model, dtype="float32") if "private" in name else None
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            model=arguments.model,
            reward_funcs=lambda completions, **columns: [0.0] * len(completions),
            train_dataset=Dataset.from_dict({"prompt": chats}),
            peft_config=LoraConfig(target_modules="all-linear") if arguments.lora else None,
            rollout_func=None if name == CONTENDERS[0] else trl_rollout(engine),
            args=GRPOConfig(
                output_dir=folder,
                model_init_kwargs={"dtype": "float32"},
                num_generations=SAMPLES,
                max_completion_length=arguments.tokens,
                generation_kwargs={"min_new_tokens": arguments.tokens},
                bf16=False,
            ),
        )
        trainer.model.train()
        trainer._generate([[{"role": "user", "content": "Hi"}]])
        trainer.state.global_step += 1
        started = time.perf_counter()
        completions = trainer._generate([chat for chat in chats for _ in range(SAMPLES)])[1]
        seconds = time.perf_counter() - started
    assert [len(ids) for ids in completions] == [arguments.tokens] * SAMPLES * len(chats)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", type=Path, default=Path(__file__).with_name("problems.jsonl"))
    parser.add_argument("--tokens", type=int, default=88, help="an answer; the default is rollout.py's mean")
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()

    print(f"{'':30}{'seconds a step':>15}{'vs default':>12}")
    seconds = {}
    for name in CONTENDERS:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            seconds[name] = process.submit(measure, name, arguments).result()
        print(f"{name:30}{seconds[name]:15.1f}{seconds[CONTENDERS[0]] / seconds[name]:11.1f}x", flush=True)


if __name__ == "__main__":
    main()
