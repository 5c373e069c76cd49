"""The same seeded requests, answered one at a time and then under random settings."""

import contextlib
import random

import torch

from swiftlite import InferRequest, load_engine
from tests.support import models
from tests.support.engines import rollout

SETTINGS = [
    {"n": 3},
    {"temperature": 0.7, "top_logprobs": 5},
    {"temperature": 1.3, "logprobs_mode": "raw", "repetition_penalty": 1.2, "top_logprobs": 2},
    {"temperature": 0},
    {"temperature": 0.9, "logprobs_mode": "sampled", "top_logprobs": 20},
    {"top_k": 30, "top_p": 0.9, "logprobs_mode": "sampled", "top_logprobs": 3},
]


@contextlib.contextmanager
def engine_on(threads, model, **options):
    """Its thread takes torch's number of threads as it starts."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with load_engine(model, **{"tokenizer": models.smol_tokenizer(), "device": "cpu"} | options) as engine:
            assert engine.backend_name == "native"
            yield engine
    finally:
        torch.set_num_threads(before)


def workload(seed, longest, max_tokens):
    """Prompts that leave a common stem at random places, each with its config."""
    chance, stem = random.Random(seed), models.random_ids(longest, seed)
    cuts = [longest, 0, *(chance.randrange(longest) for _ in SETTINGS[2:])]
    prompts = [stem[:cut] + models.random_ids(chance.randint(1, 5), 100 + cut) for cut in cuts]
    configs = [rollout(seed=index, max_tokens=max_tokens, **each) for index, each in enumerate(SETTINGS)]
    return [(InferRequest(token_ids=prompt), config) for prompt, config in zip(prompts, configs, strict=True)]


def bits_of(response):
    return [(choice.token_ids, choice.logprobs.content) for choice in response.choices]


def one_at_a_time(engine, work, **options):
    return [engine.infer([request], config, **options)[0] for request, config in work]


def shuffled(engine, work, chance, **options):
    order = chance.sample(range(len(work)), len(work))
    responses = engine.infer([work[index][0] for index in order], [work[index][1] for index in order], **options)
    return [responses[order.index(index)] for index in range(len(work))]


def scored(engine, response, config, **options):
    """As `bits_of`, or None if the config's filters are part of its logprobs."""
    if config.logprobs_mode == "sampled" and config.top_k:
        return None
    prompt, temperature = response.prompt_token_ids, 1 if config.logprobs_mode == "raw" else config.temperature
    texts, top = [prompt + choice.token_ids for choice in response.choices], config.top_logprobs or 0
    entries = engine.score(texts, start=len(prompt), temperature=temperature, top_logprobs=top, **options)
    return [(choice.token_ids, each) for choice, each in zip(response.choices, entries, strict=True)]
