"""What the speed benchmarks ask for. Answer lengths are fixed, so that every contender writes as many tokens."""

import itertools
import json
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

SAMPLES = 8
LENGTHS = [32, 48, 64, 64, 80, 96, 128, 192]
SHOTS = 2
PROBLEMS = Path(__file__).with_name("problems.jsonl")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The last two are real models with every width and the vocabulary divided, and as many layers as make 150M parameters.
# Their heads keep their sizes, and their experts their number.
RANDOM_MODELS = {
    "random-qwen3-0.6b": {
        **{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072},
        **{"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    },
    "random-qwen3.5-150m": {  # Qwen3.5-0.8B, by 2
        **{"model_type": "qwen3_5_text", "vocab_size": 124160, "hidden_size": 512, "intermediate_size": 1792},
        **{"num_hidden_layers": 16, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256},
        **{"linear_num_key_heads": 8, "linear_num_value_heads": 8},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
    "random-qwen3-moe-150m": {  # Qwen3-30B-A3B, by 8
        **{"model_type": "qwen3_moe", "vocab_size": 18992, "hidden_size": 256, "moe_intermediate_size": 96},
        **{"num_hidden_layers": 14, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "tie_word_embeddings": False},
    },
}

Prompts = list[list[int]]


@dataclass(frozen=True)
class Workload:
    prompts: Prompts
    lengths: list[int]  # of each prompt's answers
    samples: int = 1

    @property
    def tokens(self) -> int:
        return sum(self.lengths) * self.samples

    @property
    def common_prefix(self) -> list[int]:
        columns = zip(*self.prompts, strict=False)
        return [ids[0] for ids in itertools.takewhile(lambda ids: len({*ids}) == 1, columns)]

    def shortened(self, factor: int) -> "Workload":
        return Workload(self.prompts, [-(-length // factor) for length in self.lengths], self.samples)


def read_chats(dataset: Path) -> list[list[dict[str, str]]]:
    """The first rows are worked examples in the system prompt, and the next eight are the questions."""
    with dataset.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, SHOTS + len(LENGTHS))]
    if len(rows) < SHOTS + len(LENGTHS):
        raise SystemExit(f"{dataset} needs {SHOTS + len(LENGTHS)} rows, each with a question and an answer")
    shots = [f"Q: {row['question']}\nA: {row['answer']}" for row in rows[:SHOTS]]
    system = "\n\n".join(["Solve the problem step by step, then give the final answer after ####.", *shots])
    return [
        [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}] for row in rows[SHOTS:]
    ]


def rollout(model: str, dataset: Path) -> Workload:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if tokenizer.chat_template:
        prompts = tokenizer.apply_chat_template(read_chats(dataset), add_generation_prompt=True, return_dict=False)
    else:  # of about the lengths that SmolLM2 gets
        prompts = [random_ids(238, seed=0) + random_ids(41 + 10 * seed, seed) for seed in range(1, 9)]
    return Workload(prompts, LENGTHS, SAMPLES)


def long_tail(model: str, dataset: Path, groups: int = 4, median: int = 128, longest: int = 2000) -> Workload:
    """The rollout's first prompts, with a request for each sample. The lengths are a log-normal's quantiles."""
    prompts = [prompt for prompt in rollout(model, dataset).prompts[:groups] for _ in range(SAMPLES)]
    scores = [statistics.NormalDist().inv_cdf((rank + 0.5) / len(prompts)) for rank in range(len(prompts))]
    lengths = [round(median * (longest / median) ** (score / scores[-1])) for score in scores]
    random.Random(0).shuffle(lengths)
    return Workload(prompts, lengths)


def one_stream() -> Workload:
    return Workload([random_ids(32, seed=0)], [256])


def unrelated(count: int = 64) -> Workload:
    dice = random.Random(0)
    prompts = [random_ids(dice.randint(16, 256), seed) for seed in range(count)]
    return Workload(prompts, [dice.randint(16, 128) for _ in prompts])


def random_ids(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, 1000), k=length)


def with_lora(model: torch.nn.Module) -> torch.nn.Module:
    """Of rank 16 on every linear layer but the head, in float32. B is not zero, as it is before any training."""
    import peft

    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    return tuned.eval()


def save_random_model(folder: str, name: str = "random-qwen3-0.6b", **sizes: int) -> None:
    """One of `RANDOM_MODELS` but for `sizes`, with a tokenizer of numbers, so that nothing is downloaded."""
    import tokenizers

    common = {"max_position_embeddings": 40960, "tie_word_embeddings": True, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(**common | RANDOM_MODELS[name] | sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(number): number for number in range(config.vocab_size)}, unk_token="1")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="0")
    tokenizer.save_pretrained(folder)
