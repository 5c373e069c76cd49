"""A batch that was indexed, joined or built from responses is the one that `generate` gives for those rows."""

import pickle
from dataclasses import replace

import pytest
import torch

from swiftlite import InferRequest, InvalidRequestError, RequestConfig, load_engine, rollout
from swiftlite.rollout import RolloutBatch
from tests.rollout import test_images
from tests.support import models, vision
from tests.support.engines import request
from tests.support.engines import rollout as config

EVERYTHING = config(n=2, top_k=4, return_sampling_mask=True, return_routed_experts=True, top_logprobs=3)


@pytest.fixture(scope="module")
def engine():
    with load_engine(models.small("qwen3_moe"), tokenizer=models.smol_tokenizer(), device="cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def responses(engine):
    configs = [replace(EVERYTHING, max_tokens=tokens, top_k=tokens) for tokens in (6, 3, 4)]
    return engine.infer([request(4), request(9), request(6)], configs)


def assert_same(batch, expected):
    for name, value in vars(expected).items():
        if isinstance(value, torch.Tensor | dict):
            torch.testing.assert_close(getattr(batch, name), value, atol=0, rtol=0, msg=name)
        else:
            assert getattr(batch, name) == value, name


def test_from_responses_is_what_generate_gives(engine):
    prompts, unseeded = [request(4), request(9)], replace(EVERYTHING, seed=None, top_k=1, logprobs_mode="raw")
    expected = rollout.generate(engine, prompts, unseeded)
    engine.flush_cache()
    assert_same(RolloutBatch.from_responses(engine, engine.infer(prompts, unseeded)), expected)


def test_cat_pads_every_field_and_keeps_groups_apart(engine, responses):
    parts = [RolloutBatch.from_responses(engine, some) for some in (responses[:1], [], responses[1:2], responses[2:])]
    assert_same(RolloutBatch.cat(parts), RolloutBatch.from_responses(engine, responses))


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (-1, [5]),
        (slice(None, None, -2), [5, 3, 1]),
        ([4, 0, 4], [4, 0, 4]),
        ([], []),
        ([True, False] * 3, [0, 2, 4]),
        (torch.arange(6) > 3, [4, 5]),
        (torch.tensor([2, 1]).numpy(), [2, 1]),
    ],
    ids=str,
)
def test_index(engine, responses, index, rows):
    batch = replace(RolloutBatch.from_responses(engine, responses), rewards=torch.arange(6.0))
    chosen = batch[index]
    assert (len(chosen), chosen.rewards.tolist(), chosen.texts) == (len(rows), rows, [batch.texts[row] for row in rows])
    for name in ("group", "completion_ids", "logprobs", "sampling_mask", "routed_experts", "top_logprobs"):
        assert torch.equal(getattr(chosen, name), getattr(batch, name)[rows])
    assert_same(RolloutBatch.cat([batch[:2], batch[2:]]), batch)


def test_bad_arguments(engine, responses):
    batch = RolloutBatch.from_responses(engine, responses)
    for index in ("logprobs", 1.5, (0, 1), [[0]], [True, False], None):
        with pytest.raises(InvalidRequestError, match=r"index must be|mask has the shape"):
            batch[index]
    with pytest.raises(IndexError):
        batch[6]
    for others, message in [
        ([replace(batch, rewards=torch.zeros(6))], "only some of the batches have rewards"),
        ([replace(batch, logprobs_mode="raw")], "differ in logprobs_mode"),
        ([responses[0]], "RolloutBatch"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            RolloutBatch.cat([batch, *others])
    with pytest.raises(InvalidRequestError, match="needs logprobs"):
        RolloutBatch.from_responses(engine, engine.infer([request()], RequestConfig(max_tokens=1)))
    with pytest.raises(InvalidRequestError, match="must agree"):
        RolloutBatch.from_responses(engine, [*responses, *engine.infer([request()], config(max_tokens=1))])


@pytest.mark.parametrize("kind", [*vision.KINDS, "gemma3"])
def test_images_follow_their_rows(load, kind):
    model, processor = vision.tiny_vlm(kind)
    engine, first, second = load(model, tokenizer=processor), test_images.FIRST, test_images.SECOND
    prompts = [InferRequest("<image>What?", [first]), "Only text", InferRequest(vision.chat([second, " and ", first]))]
    responses = engine.infer(prompts, config(max_tokens=2))
    with pytest.raises(InvalidRequestError, match="pass the prompts"):
        RolloutBatch.from_responses(engine, responses)
    batch = pickle.loads(pickle.dumps(RolloutBatch.from_responses(engine, responses, prompts)))
    parts = [RolloutBatch.from_responses(engine, [each], [prompts[at]]) for at, each in enumerate(responses)]
    assert_same(RolloutBatch.cat(parts), batch)
    test_images.assert_trainable(model, batch[[2, 1, 0, 2]][1:])
    assert batch[1].model_inputs == {}


def test_forced_tokens_are_outside_the_loss_mask(load, reference):
    engine = load(reference)
    thinking = config(max_reasoning_tokens=2, top_k=5, return_sampling_mask=True, top_logprobs=2)
    batch = rollout.generate(engine, [InferRequest(prompt="<think>")], thinking)
    closing = models.encode("</think>")
    forced = slice(2, 2 + len(closing))
    assert batch.completion_ids[0, forced].tolist() == closing
    assert batch.completion_mask[0].tolist() == [1, 1] + [0] * len(closing) + [1] * (6 - len(closing))
    assert batch.attention_mask.all()
    assert (batch.logprobs[0, forced] == 0).all()
    assert (batch.weight_versions[0, forced] == -1).all()
    assert (batch.top_token_ids[0, forced] == -1).all()
    assert batch.sampling_mask[0, forced, 0].tolist() == closing
