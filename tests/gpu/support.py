"""Random models of real sizes, and an oracle for bfloat16. On a CPU the same code runs at small sizes."""

import copy

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from tests.gpu.monitor import DEVICE, counts, measured
from tests.support.models import random_ids


def sized(on_gpu, on_cpu):
    return on_cpu if DEVICE == "cpu" else on_gpu


def _shape(vocabulary, width, inner, layers, heads, kv_heads, head_dim):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


SHAPES = {
    "0.6B": sized(_shape(151936, 1024, 3072, 28, 16, 8, 128), _shape(1024, 128, 96, 2, 4, 2, 32)),
    "8B": sized(_shape(151936, 4096, 12288, 36, 32, 8, 128), _shape(1024, 128, 96, 2, 4, 1, 32)),
}
ONE_STEP = 8192  # a `max_batch_tokens` with which short prompts are all prefilled together
_CHUNK = 1024  # tokens. In one pass, the attention scores of a long prompt would not fit in memory


def qwen3(size="0.6B", **overrides):
    settings = {"max_position_embeddings": 40960, "tie_word_embeddings": size == "0.6B", "eos_token_id": 2}
    config = Qwen3Config(**SHAPES[size] | settings | overrides)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def cache_bytes(model, tokens):
    """Stages share the GPU, so none may take the default, which is a part of all the free memory."""
    config = model.config
    return tokens * config.num_hidden_layers * config.num_key_value_heads * 2 * config.head_dim * model.dtype.itemsize


def generate(engine, requests, config, **options):
    """The responses, and the number of decode steps that were replayed from a graph."""
    before = counts["decode_replays"]
    responses = engine.infer(requests, config, use_tqdm=False, **options)
    return responses, counts["decode_replays"] - before


class Oracle:
    """transformers on a copy of a bfloat16 model: in float32 for the truth, and in bfloat16 for the tolerance.

    Two correct bfloat16 programs round at different places, so their errors are of one size but not the same. The
    engine's mean error may be twice that of transformers, and its largest, which varies more, four times.
    """

    def __init__(self, model):
        self._rounded, self._exact = copy.deepcopy(model).eval(), copy.deepcopy(model).float().eval()

    def assert_matches(self, what, responses, *, unlike=None):
        """The tolerance must also rule out another oracle's weights, or else another first half of each prompt."""
        exact = _logprobs(self._exact, responses)
        reported = [choice.token_logprobs for response in responses for choice in response.choices]
        ours = (torch.tensor(reported) - exact).abs()
        theirs = (_logprobs(self._rounded, responses) - exact).abs()
        wrong = (_logprobs((unlike or self)._exact, responses, other_start=unlike is None) - exact).abs()
        errors = {"mean_error": ours.mean(), "max_error": ours.max(), "mean_error_if_wrong": wrong.mean()}
        measured(what, **errors, transformers_mean_error=theirs.mean(), transformers_max_error=theirs.max())
        assert ours.mean() < 2 * theirs.mean(), f"a mean error of {ours.mean():.4f}, against {theirs.mean():.4f}"
        assert ours.max() < 4 * theirs.max(), f"a largest error of {ours.max():.4f}, against {theirs.max():.4f}"
        assert wrong.mean() > 4 * theirs.mean(), "the tolerance is too wide to show a wrong result"


@torch.no_grad()
def _logprobs(model, responses, other_start=False):
    """[choices, tokens], for answers of one length."""
    rows = []
    for response in responses:
        prompt = response.prompt_token_ids
        if other_start:
            prompt = random_ids(len(prompt) // 2, seed=12345) + prompt[len(prompt) // 2 :]
        ids = torch.tensor([prompt + choice.token_ids for choice in response.choices], device=model.device)
        cache = None
        for chunk in ids[:, : len(prompt) - 1].split(_CHUNK, dim=1):
            cache = model(chunk, past_key_values=cache, use_cache=True, logits_to_keep=1).past_key_values
        logits = model(ids[:, len(prompt) - 1 : -1], past_key_values=cache, use_cache=True).logits.float()
        rows.append(logits.log_softmax(-1).gather(2, ids[:, len(prompt) :, None])[..., 0].cpu())
    return torch.cat(rows)
