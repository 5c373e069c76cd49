"""TRL's trainers on tiny models, and a record of what their `vllm_generation` gives them."""

import copy
import importlib
import warnings
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from datasets import Dataset

from tests.support import models, oracle

CHATS = [[{"role": "user", "content": f"What is {number} + 1?"}] for number in range(8)]
MODULES = {
    **dict.fromkeys(("GRPO", "RLOO", "Distillation"), "trl"),
    **{name: f"trl.experimental.{name.lower()}" for name in ("GMPO", "GOLD", "SDFT", "SDPO")},
    "ServerDistillation": "trl.experimental.server_distillation",
    "IWOPD": "trl.experimental.iw_opd",
}
CALL = '<tool_call>\n{"name": "double", "arguments": {"number": 4}}\n</tool_call>'
GAP = "sampling/sampling_logp_difference/max"  # between the logprobs that TRL was given and its own
_SETTINGS = {
    "max_steps": 2,
    "learning_rate": 1e-2,
    "per_device_train_batch_size": 4,
    "max_completion_length": 4,
    "bf16": False,
    "use_cpu": True,
    "save_strategy": "no",
    "disable_tqdm": True,
    "activation_checkpointing": False,
}
_PARTS = ("processing_class", "peft_config", "tools", "environment_factory", "rollout_func", "callbacks")


def varied(completion_ids, **columns):
    return [float(sum(ids) % 7) for ids in completion_ids]


def make_trainer(folder, kind="GRPO", model=None, rows=None, **settings):
    """`settings` go to the trainer if it takes them, and otherwise to its config."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are importing from 'trl.experimental'")
        module = importlib.import_module(MODULES[kind])
    model = models.tiny() if model is None else model
    parts = {"processing_class": copy.copy(models.smol_tokenizer())}
    parts |= {name: settings.pop(name) for name in _PARTS if name in settings}
    rows = rows or {"prompt": CHATS}
    if kind in ("GRPO", "GMPO", "RLOO", "SDPO"):
        parts["reward_funcs"], settings = varied, {"num_generations": 2} | settings
    if kind in ("Distillation", "GOLD", "IWOPD"):
        parts["teacher_model"] = models.tiny(seed=1, vocab_size=model.config.vocab_size)
    if kind == "RLOO":
        settings = {"beta": 0} | settings
    if kind in ("SDFT", "SDPO", "IWOPD"):  # they load a teacher, or its tokenizer, by this name
        teacher = parts.get("teacher_model", model)
        teacher.config.name_or_path = models.save(teacher, folder / "teacher")
    if kind in ("GOLD", "IWOPD"):
        rows = {"messages": [[*chat, {"role": "assistant", "content": "Yes"}] for chat in CHATS]}
        settings = {"lmbda": 1.0} | settings
    if kind in ("SDFT", "SDPO"):
        rows, settings = rows | {"privileged_context": ["Yes"] * len(CHATS)}, {"num_generations": 2} | settings
    config = getattr(module, f"{kind}Config")(output_dir=str(folder), **_SETTINGS | settings)
    dataset = Dataset.from_dict(rows)
    return getattr(module, f"{kind}Trainer")(model, args=config, train_dataset=dataset, eval_dataset=dataset, **parts)


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any number.
    """
    return 2 * number


def tool_caller(model_type="llama", **overrides):
    """Settings for a model whose turns are a few calls of `double`, or none. A whole call is one token."""
    tokenizer = copy.copy(_tool_tokenizer())
    model = models.tiny(model_type, vocab_size=len(tokenizer), **overrides)
    call = tokenizer.convert_tokens_to_ids(CALL)
    model.lm_head.weight.data[call] = 0  # as EOS has, so that only the biases set their odds
    return {
        "model": model,
        "processing_class": tokenizer,
        "generation_kwargs": {"logit_bias": {call: 31, models.EOS: 30}, "max_new_tokens": 3},
        "max_completion_length": 200,
        "max_tool_calling_iterations": 2,
        "learning_rate": 1e-3,
        "seed": 1,  # under which each step has a call
    }


@cache
def _tool_tokenizer():
    from trl.chat_template_utils import qwen3_chat_template

    tokenizer = copy.deepcopy(models.smol_tokenizer())
    tokenizer.add_tokens([CALL])
    tokenizer.chat_template = qwen3_chat_template
    return tokenizer


@dataclass
class Call:
    step: int
    prompts: list
    completions: list
    logprobs: list
    candidates: list
    masks: list | None

    def assert_from(self, model, temperature=1.0):
        for row, (prompt, completion) in enumerate(zip(self.prompts, self.completions, strict=True)):
            for position, scores in enumerate(oracle.logits(model, prompt, completion) / temperature):
                support = scores if self.masks is None else scores[self.masks[row][position]]
                candidates = self.candidates[row][position]
                assert completion[position] in candidates
                expected = (scores[candidates] - torch.logsumexp(support, 0)).tolist()
                assert self.logprobs[row][position] == pytest.approx(expected, abs=oracle.TOLERANCE)


def record(trainer, check=True):
    """The calls to come, each compared with the trainer's model of that moment. All are made to ask for logprobs."""
    generation, calls = trainer.vllm_generation, []
    generate, generation.logprobs = generation.generate, generation.logprobs or 0

    def recorded(*arguments, **options):
        result = generate(*arguments, **options)
        calls.append(Call(trainer.state.global_step, *copy.deepcopy(result)))
        if check:
            calls[-1].assert_from(trainer.model, generation.temperature)
        return result

    generation.generate = recorded
    return calls


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
