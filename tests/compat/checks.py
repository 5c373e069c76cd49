"""What must hold on every one of the engines."""

import asyncio
from dataclasses import replace

import pytest

from swiftlite.compat import InferRequest, InferStats, RequestConfig
from tests.support import oracle

DETAILED = RequestConfig(max_tokens=6, temperature=0.7, seed=0, logprobs=True, return_details=True)


def ask(text="Name a river.", **fields):
    return InferRequest([{"role": "user", "content": text}], **fields)


def text_of(chunks, index=0):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices if choice.index == index)


def assert_runs(model, engine, config=DETAILED, temperature=1.0, **options):
    [response] = engine.infer([ask()], config, **options)
    [choice] = response.choices
    expected = oracle.logprobs(model, response.prompt_token_ids, choice.token_ids, temperature).tolist()
    assert [entry["logprob"] for entry in choice.logprobs["content"]] == pytest.approx(expected, abs=oracle.TOLERANCE)
    return response


def assert_all_calls_agree(engine):
    requests, streamed = [ask("One"), vars(ask("One")), ask("Two words")], replace(DETAILED, stream=True)
    whole, in_chunks = InferStats(), InferStats()
    texts = [response.choices[0].message.content for response in engine.infer(requests, DETAILED, [whole])]
    assert len(set(texts)) == 3

    streams = engine.infer(requests, streamed, metrics=[in_chunks])
    begun = next(streams[0])
    assert [text_of(streams[2]), text_of(streams[1]), text_of([begun, *streams[0]])] == texts[::-1]
    for name in ("num_prompt_tokens", "num_generated_tokens", "num_samples"):
        assert whole.compute()[name] == in_chunks.compute()[name] > 0

    async def at_once():
        stream, response = await asyncio.gather(*(engine.infer_async(requests[0], c) for c in (streamed, DETAILED)))
        return [text_of([chunk async for chunk in stream]), response.choices[0].message.content]

    assert asyncio.run(at_once()) == [texts[0]] * 2
