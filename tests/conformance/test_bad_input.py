"""Each mistake gets a typed error that names it, and the other requests go on."""

import pytest
import torch

from swiftlite import Capability, EngineError, InferRequest, InvalidRequestError, RequestConfig, UnsupportedError
from tests.conformance.targets import engine_only
from tests.support import models, oracle
from tests.support.engines import ENDLESS, probe, request, rollout
from tests.support.models import CONTEXT

VOCAB_SIZE = len(models.smol_tokenizer())

PAST_THE_MODELS_LIMITS = {
    "past the context": ({"token_ids": [5] * (CONTEXT + 1)}, f"{CONTEXT + 1} tokens.*{CONTEXT}"),
    "fills the context": ({"token_ids": [5] * CONTEXT}, "no room"),
    "huge text": ("word " * 10**6, "5000000 characters.*limit"),
    "id too large": ({"token_ids": [5, VOCAB_SIZE]}, f"{VOCAB_SIZE}.*vocabulary"),
}
MALFORMED = {
    "empty text": ({"prompt": ""}, "empty"),
    "empty message": ("", "empty"),
    "no messages": ({"messages": []}, "empty"),
    "no ids": ({"token_ids": []}, "empty"),
    "negative id": ({"token_ids": [-100, 5]}, "-100.*vocabulary"),
    "fractional id": ({"token_ids": [5.5]}, "integers"),
    "batch of ids": ({"token_ids": torch.ones(1, 3, dtype=torch.long)}, "flat list"),
    "lone surrogate": ("\ud83d", "Unicode"),
    "no role": ({"messages": [{"content": "Hi"}]}, "role"),
    "number for content": ({"messages": [{"role": "user", "content": 7}]}, "content"),
    "two prompts": ({"prompt": "a", "token_ids": [5]}, "exactly one"),
    "misspelt field": ({"mesages": "Hi"}, "did you mean 'messages'"),
    "set of ids": ({"token_ids": {9, 5}}, "order"),
    "array of tools": ({"messages": "Hi", "tools": torch.ones(2)}, "tools"),
    "tools as a variable": ({"messages": "Hi", "chat_template_kwargs": {"tools": []}}, "field of the request"),
    "number for a variable": ({"messages": "Hi", "chat_template_kwargs": {1: 2}}, "chat_template_kwargs"),
    "not a request": (None, "InferRequest"),
}


@pytest.mark.parametrize("case", [*PAST_THE_MODELS_LIMITS, *engine_only(*MALFORMED)])
def test_bad_request_fails_alone(engine, reference, case):
    bad, cause = (PAST_THE_MODELS_LIMITS | MALFORMED)[case]
    with pytest.raises(InvalidRequestError, match=cause):
        engine.infer([request(), bad], rollout())
    for infer in (engine.infer, engine.infer_iter):
        before, error, after = infer([request(), bad, request()], rollout(max_tokens=2), return_exceptions=True)
        assert isinstance(error, InvalidRequestError)
        oracle.assert_matches(reference, [before, after])


@pytest.mark.parametrize(
    ("call", "cause", "needed"),
    [
        (lambda engine: engine.infer("Hi"), "brackets", None),
        (lambda engine: engine.score([[5, 6], [-1]]), "(?s)vocabulary.*request 1 of the call", Capability.SCORE),
        (lambda engine: engine.infer(InferRequest("Hi")), "brackets", None),
        (lambda engine: engine.infer(["Hi"], {"max_tokens": 1}), "RequestConfig", None),
        (lambda engine: engine.infer(["Hi", "Ho"], [rollout()]), "fewer configs", None),
        (lambda engine: engine.infer(["Hi"], RequestConfig(stop_token_ids=[10**6])), "stop_token_ids", None),
        (lambda engine: engine.infer([request(CONTEXT - 2)], RequestConfig(min_tokens=3)), "min_tokens=3", None),
        (lambda engine: engine.stream("", rollout()), "empty", Capability.STREAMING),
        (lambda engine: engine.score([[5, 6]], start=0), "start", Capability.SCORE),
        (lambda engine: engine.score([[5, 6]], start=3), "start", Capability.SCORE),
        (lambda engine: engine.score([[5, 6]], temperature=float("nan")), "temperature", Capability.SCORE),
        (lambda engine: engine.score([5, 6]), "flat list", Capability.SCORE),
        (lambda engine: engine.update_weights({}, in_flight="pause"), "in_flight", None),
    ],
)
def test_bad_call_is_refused(engine, target, call, cause, needed):
    has_it = needed is None or needed in target.required | engine.capabilities
    with pytest.raises(InvalidRequestError if has_it else UnsupportedError, match=cause if has_it else needed):
        call(engine)


@pytest.mark.engine_only
@pytest.mark.parametrize(
    "fields",
    [{"tools": [{"type": "function", "function": {"name": "add"}}]}, {"chat_template_kwargs": {"thinking": False}}],
)
def test_what_the_template_would_ignore_is_refused(engine, fields):
    with pytest.raises(UnsupportedError, match=f"ignores {next(iter(fields))}"):
        engine.infer([InferRequest("Hi", **fields)], rollout())


@pytest.mark.needs(Capability.STREAMING)
def test_duplicate_id_fails_while_the_first_goes_on(engine):
    first = engine.stream(request(request_id="same"), ENDLESS)
    with pytest.raises(InvalidRequestError, match="'same' is a duplicate") as raised:
        engine.infer([request(request_id="same")], rollout())
    assert raised.value.request_id == "same"
    assert engine.stats().running == 1
    first.close()
    assert engine.infer([request(request_id="same")], rollout())[0].id == "same"


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_fail_their_own_request_only(start, reference, tmp_path, temperature):
    poisoned, poison = models.tiny(), 2000
    with torch.no_grad():
        poisoned.model.embed_tokens.weight[poison] = torch.nan
    engine = start(models.save(poisoned, tmp_path))
    bad = InferRequest(token_ids=[*request(50).token_ids[:40], poison, *models.random_ids(20)])

    config = rollout(n=2, temperature=temperature)
    before, error, after = engine.infer([request(50), bad, request(7)], config, return_exceptions=True)
    assert isinstance(error, EngineError)
    assert "NaN" in str(error)
    oracle.assert_matches(reference, [before, after, *probe(engine)])
    if Capability.SCORE in engine.capabilities:
        with pytest.raises(EngineError, match="NaN"):
            engine.score([bad])


@pytest.mark.parametrize("model", ["./no/such/folder", "", "not a hub id"])
def test_missing_model(start, model):
    with pytest.raises(InvalidRequestError, match=f"cannot load the model {model!r}"):
        start(model)


def test_context_longer_than_the_models(start, checkpoint):
    with pytest.raises(InvalidRequestError, match=f"max_model_len.*{CONTEXT}"):
        start(checkpoint, max_model_len=CONTEXT + 1)
