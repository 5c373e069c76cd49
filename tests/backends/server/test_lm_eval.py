"""lm-eval's `local-completions` against `swift deploy`, whose scores must be those of one forward pass."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

from swiftlite import InferRequest, RequestConfig
from tests.support import models, oracle

CONTEXT = "The tide is high in the"


@pytest.fixture(scope="module", params=[{"batch_size": 3}, {"num_concurrent": 2, "tokenized_requests": False}], ids=str)
def harness(request, server, folder):
    return LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions",
        model="org/tiny",
        tokenizer=folder,
        header={"Authorization": "Bearer secret"},
        max_retries=1,
        **request.param,
    )


def instances(kind, arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


def test_loglikelihoods_and_greedy_flags(harness):
    model, tokenizer = models.tiny(), models.smol_tokenizer()
    contexts = [CONTEXT, "A river", "Name a", "One, two,", "It was the"]
    likeliest = [tokenizer.decode(oracle.logits(model, models.encode(text), [0]).argmax(-1)) for text in contexts]
    pairs = [
        (CONTEXT, " morning, 潮 and all."),
        *(pair for pair in zip(contexts, likeliest, strict=True) if pair[1][0] == " "),
    ]
    scores = harness.loglikelihood(instances("loglikelihood", pairs))
    for (context, target), (logprob, is_greedy) in zip(pairs, scores, strict=True):
        prompt = models.encode(context)
        answer = models.encode(context + target)[len(prompt) :]
        assert logprob == pytest.approx(oracle.logprobs(model, prompt, answer).sum().item(), abs=oracle.TOLERANCE)
        assert is_greedy == (oracle.logits(model, prompt, answer).argmax(-1).tolist() == answer)
    assert {is_greedy for _, is_greedy in scores} == {True, False}


def test_rolling_loglikelihood(harness):
    expected = oracle.logprobs(models.tiny(), [harness.prefix_token_id], models.encode(CONTEXT)).sum().item()
    scores = harness.loglikelihood_rolling(instances("loglikelihood_rolling", [(CONTEXT,)]))
    assert scores == pytest.approx([expected], abs=oracle.TOLERANCE)


def test_generation(harness, engine):
    [response] = engine.infer([InferRequest(prompt=CONTEXT)], RequestConfig(max_tokens=8, temperature=0, stop="\n"))
    options = {"until": ["\n"], "max_gen_toks": 8, "do_sample": False}
    assert harness.generate_until(instances("generate_until", [(CONTEXT, options)])) == [response.choices[0].text]
