"""TRL's GRPOTrainer with swiftlite's rollouts: teach a small model to answer briefly. Needs `pip install '.[trl]'`.

The one line that matters is `swiftlite.attach(trainer)`, which runs an engine on the trainer's model.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import swiftlite


def brevity(completion_ids: list[list[int]], **columns: object) -> list[float]:
    return [-float(len(ids)) for ids in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()

    sums = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}]} for a in range(9) for b in range(9)]
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            model=arguments.model,
            reward_funcs=brevity,
            train_dataset=Dataset.from_list(sums),
            peft_config=LoraConfig(target_modules="all-linear") if arguments.lora else None,
            args=GRPOConfig(
                output_dir=folder,
                max_steps=arguments.steps,
                learning_rate=3e-4 if arguments.lora else 1e-5,
                max_completion_length=24,
                logging_steps=1,
                save_strategy="no",
                bf16=torch.cuda.is_available(),
            ),
        )
        swiftlite.attach(trainer)
        trainer.train()


if __name__ == "__main__":
    main()
