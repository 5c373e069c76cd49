"""Where an answer ends, and that a stream adds up to it."""

import asyncio

import pytest

from swiftlite import Capability, InvalidRequestError, RequestConfig, UnsupportedError
from tests.support import models
from tests.support.engines import request, rollout
from tests.support.models import EOS, encode


@pytest.fixture(scope="module")
def short_engine(target, tmp_path_factory):
    """It has a context of 32 tokens, and two EOS ids."""
    model = models.scripted([100, 101, 0, 102, 103, EOS])
    folder = models.save(model, tmp_path_factory.mktemp("short"), eos_token_id=[EOS, 0])
    with target.open(folder, max_model_len=32) as engine:
        yield engine


def added_up(chunks, index=0):
    parts = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    assert [part.finish_reason for part in parts[:-1]] == [None] * (len(parts) - 1)
    return (
        "".join(part.delta.content for part in parts),
        [token_id for part in parts for token_id in part.token_ids],
        pytest.approx([logprob for part in parts for logprob in part.token_logprobs], abs=1e-4),
        parts[-1].finish_reason,
    )


def whole(choice):
    return choice.message.content, choice.token_ids, choice.token_logprobs, choice.finish_reason


def answer(engine, prompt, **settings):
    """Text, ids and reason, having checked that the stream gives the same."""
    config = RequestConfig(**{"max_tokens": 12, "logprobs": True} | settings)
    [choice] = engine.infer([prompt], config)[0].choices
    if Capability.STREAMING in engine.capabilities:
        assert whole(choice) == added_up(list(engine.stream(prompt, config)))
    assert len(choice.token_logprobs) == len(choice.token_ids)
    return choice.message.content, choice.token_ids, choice.finish_reason


def test_eos_is_kept_in_the_ids_though_it_is_the_pad_id(engine, script):
    ids = [*encode("Yes."), EOS]
    prompt = script([*ids, *encode(" more")])
    assert answer(engine, prompt) == ("Yes.", ids, "stop")
    assert answer(engine, prompt, max_tokens=3) == ("Yes.", ids, "stop")
    assert answer(engine, prompt, max_tokens=2) == ("Yes.", ids[:2], "length")
    assert answer(engine, prompt, skip_special_tokens=False) == ("Yes.<|im_end|>", ids, "stop")
    assert answer(engine, prompt, ignore_eos=True, max_tokens=4) == ("Yes. more", [*ids, *encode(" more")], "length")


def test_every_eos_id_of_the_checkpoint_stops(short_engine):
    assert answer(short_engine, {"token_ids": [100]})[1:] == ([101, 0], "stop")
    assert answer(short_engine, {"token_ids": [102]})[1:] == ([103, EOS], "stop")


def test_stop_token_ids(engine, script):
    ids = encode("one two three")
    assert answer(engine, script(ids), stop_token_ids=[ids[1]]) == ("one", ids[:2], "stop")


@pytest.mark.raw_logprobs
def test_min_tokens_holds_off_every_kind_of_stop(engine, target, script):
    ids = [*encode("one two three"), EOS]
    prompt = script(ids)
    if not target.can_ban_ids:
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*min_tokens"):
            answer(engine, prompt, min_tokens=3)
        return
    assert answer(engine, prompt, min_tokens=3) == ("one two three", ids, "stop")
    assert answer(engine, prompt, min_tokens=2, stop="two") == ("one two three", ids, "stop")
    _, longer, _ = answer(engine, prompt, min_tokens=5, max_tokens=5, temperature=1.0, seed=0)
    assert longer[:3] == ids[:3]
    assert len(longer) == 5
    assert EOS not in longer


def test_stop_string_that_ends_inside_a_token(engine, script):
    ids = encode("x</answer>. more")
    assert engine.tokenizer.convert_ids_to_tokens(ids[1:4]) == ["</", "answer", ">."]
    prompt = script(ids)
    assert answer(engine, prompt, stop="</answer>") == ("x", ids[:4], "stop")
    assert answer(engine, prompt, stop="</answer>", max_tokens=2) == ("x</", ids[:2], "length")
    assert answer(engine, prompt, stop=["</answers>"], max_tokens=5) == ("x</answer>. more", ids, "length")


def test_stop_string_that_spells_a_special_token(engine, script):
    ids = [*encode("a<|im_start|>b"), EOS]
    assert answer(engine, script(ids), stop="<|im_start|>") == ("a", ids[:2], "stop")
    assert answer(engine, script(ids), stop="<|im_start|>b", skip_special_tokens=False) == ("a", ids[:3], "stop")
    with pytest.raises(InvalidRequestError, match="skip_special_tokens=False"):
        answer(engine, script(ids), stop="<|im_start|>b")


def test_characters_that_span_tokens(engine, script):
    flamingo, cjk = encode("\U0001f9a9"), encode("\u95eb")
    assert (len(flamingo) > 2, len(cjk) > 1) == (True, True)
    prompt = script([*encode(" so"), *flamingo, *cjk, *encode("\ufffd"), *encode("!"), EOS])
    assert answer(engine, prompt)[0] == " so\U0001f9a9\u95eb\ufffd!"
    assert answer(engine, prompt, max_tokens=3)[0] == " so\ufffd"
    assert answer(engine, prompt, stop="\u95eb")[0] == " so\U0001f9a9"


def test_without_max_tokens_the_context_is_the_limit(short_engine):
    configs = [rollout(max_tokens=None), rollout(max_tokens=None), rollout(max_tokens=1000)]
    responses = short_engine.infer([request(20), request(5), request(31)], configs)
    assert [response.usage.total_tokens for response in responses] == [32] * 3
    assert {response.choices[0].finish_reason for response in responses} == {"length"}


@pytest.mark.parametrize("max_tokens", [1, 9])
@pytest.mark.needs(Capability.STREAMING, Capability.SEED)
def test_streams_of_several_samples_add_up(engine, max_tokens):
    config = rollout(n=3, max_tokens=max_tokens)
    [response] = engine.infer([request(10)], config)

    async def read_async():
        return [chunk async for chunk in engine.stream_async(request(10), config)]

    for chunks in (list(engine.stream(request(10), config)), asyncio.run(read_async())):
        assert [whole(choice) for choice in response.choices] == [added_up(chunks, index) for index in range(3)]
        assert chunks[-1].usage == response.usage
