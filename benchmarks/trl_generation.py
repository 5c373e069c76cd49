"""The time that TRL's GRPOTrainer and RLOOTrainer spend generating for one step, by default and after `attach`.

The prompts are those of rollout.py, with eight samples each. The trainer's own generation phase is timed, weight sync
included, after one warm-up. Every answer has the same length, so all contenders write the same number of tokens. Each
has a process of its own.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from workloads import MODEL, PROBLEMS, SAMPLES, read_chats

TRAINERS = ("GRPO", "RLOO")


def measure(kind: str, engine_options: dict[str, Any] | None, arguments: argparse.Namespace) -> float:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers.utils.logging import disable_progress_bar

    import swiftlite

    disable_progress_bar()
    chats = read_chats(arguments.dataset)
    with tempfile.TemporaryDirectory() as folder:
        trainer = getattr(trl, f"{kind}Trainer")(
            model=arguments.model,
            reward_funcs=lambda completions, **columns: [0.0] * len(completions),
            train_dataset=Dataset.from_dict({"prompt": chats}),
            peft_config=LoraConfig(target_modules="all-linear") if arguments.lora else None,
            args=getattr(trl, f"{kind}Config")(
                output_dir=folder,
                model_init_kwargs={"dtype": "float32"},
                num_generations=SAMPLES,
                max_completion_length=arguments.tokens,
                generation_kwargs={"min_new_tokens": arguments.tokens},
                beta=0.0,  # no reference model, which generation does not use
                bf16=False,
            ),
        )
        if engine_options is not None:
            swiftlite.attach(trainer, **engine_options)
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
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dataset", type=Path, default=PROBLEMS)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--tokens", type=int, default=88, help="an answer; the default is rollout.py's mean")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--private", action="store_true", help="the engine has its own copy of the weights")
    arguments = parser.parse_args()

    print(f"{'seconds a step':16}{'default':>10}{'attach':>10}{'speed-up':>10}")
    for kind in arguments.trainers:
        seconds = []
        for engine_options in (None, {"share_weights": not arguments.private}):
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
                seconds.append(process.submit(measure, kind, engine_options, arguments).result())
        default, ours = seconds
        print(f"{kind:16}{default:10.1f}{ours:10.1f}{default / ours:9.1f}x", flush=True)


if __name__ == "__main__":
    main()
