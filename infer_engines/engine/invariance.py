"""Tries another library's batch-invariant mode on the loaded model, since it may not cover every layer and device."""

import itertools

from infer_engines.engine.engine import Engine
from infer_engines.errors import UnsupportedError
from infer_engines.requests import InferRequest, RequestConfig

_PROMPT_TOKENS = (70, 3, 33, 150, 9, 18, 101, 5)  # the first is the one that is compared
_ANSWER_TOKENS = 8


def check_invariance(engine: Engine) -> None:
    """Raises unless a request gives the same bits alone, from the prefix cache, and in a batch."""
    info = engine.core.backend.info
    banned, answer_tokens = set(info.unsampleable_ids), min(_ANSWER_TOKENS, info.max_model_len // 2)
    ids = (each for each in itertools.cycle(range(info.vocab_size)) if each not in banned)
    lengths = [min(length, info.max_model_len - answer_tokens) for length in _PROMPT_TOKENS]
    request, *others = [InferRequest(token_ids=[*itertools.islice(ids, length)]) for length in lengths]
    config = RequestConfig.for_rollout(max_tokens=answer_tokens, ignore_eos=True, seed=0)

    def answer(before: list[InferRequest]) -> object:
        requests = [*before, request]
        [choice] = engine.infer(requests, [config] * len(requests), use_tqdm=False)[-1].choices
        return choice.token_ids, choice.token_logprobs

    alone, answers = answer([]), {"from the prefix cache": answer([])}
    engine.flush_cache()
    answers["in a batch"] = answer(others)
    engine.flush_cache()
    for how, other in answers.items():
        if other != alone:
            raise UnsupportedError(
                f"the {engine.backend_name} backend cannot take deterministic=True for {info.name}: "
                f"in its batch-invariant mode, a request gave other logprobs {how} than alone"
            )
