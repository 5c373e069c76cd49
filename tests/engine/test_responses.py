"""What the output processor makes of a backend's tokens, and what that costs."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest

from infer_engines.backends.base import GenerateJob, Token
from infer_engines.engine.output_processor import GenerateState
from infer_engines.generation_config import resolve
from infer_engines.responses import Logprobs, TokenLogprob, TopLogprob
from infer_engines.tokenization.reasoning import Reasoning
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite import RequestConfig
from swiftlite.rollout.batches import Row
from tests.engine.test_streamer import byte_fallback_tokenizer

TOKENIZER = byte_fallback_tokenizer()
A, B, HALF = TOKENIZER.convert_tokens_to_ids(["▁a", "▁b", "<0xC3>"])
RIVAL = TopLogprob(" b", B, -2.0, [32, 98])
EXPECTED = Logprobs(
    [TokenLogprob(" a", A, -0.5, [32, 97], [RIVAL]), TokenLogprob("\ufffd", HALF, -0.5, [0xC3], [RIVAL])], "raw"
)


def running(token_ids, vocabulary=None, **settings):
    """A request that has got these tokens, and the list that its response will come to."""
    decoding = resolve(RequestConfig(logprobs=True, top_logprobs=1, **settings), None, TOKENIZER)
    job, results = GenerateJob((A,), decoding, len(token_ids) + 1, 0, 0), []
    vocabulary = vocabulary or Vocabulary(TOKENIZER)
    shared = {"model": "", "vocabulary": vocabulary, "reasoning": Reasoning(TOKENIZER, vocabulary)}
    request = GenerateState("", job, continues_text=False, streaming=False, **shared)
    request.deliver = results.append
    for token_id in token_ids:
        request.accept(Token(job.id, 0, token_id, -0.5, [(B, -2.0)], None), 0)
    return request, results


def choice_of(token_ids, vocabulary=None, **settings):
    request, results = running(token_ids, vocabulary, **settings)
    request.abort()
    return results[0].choices[0]


def tracked_objects():
    gc.collect(1)
    gc.collect()  # a tuple is let go only after the tuples in it
    return len(gc.get_objects())


@pytest.mark.parametrize(
    "read",
    [lambda each: each, repr, dataclasses.asdict, dataclasses.replace, copy.copy, copy.deepcopy],
    ids=["itself", "repr", "asdict", "replace", "copy", "deepcopy"],
)
def test_logprobs_read_like_ones_made_from_a_list(read):
    assert read(choice_of([A, HALF]).logprobs) == read(EXPECTED)


def test_logprobs_survive_pickling_and_changes_to_their_choice():
    choice = choice_of([A, HALF])
    choice.token_ids.pop()
    choice.token_logprobs.clear()
    assert pickle.loads(pickle.dumps(choice)).logprobs == EXPECTED
    assert type(choice.logprobs.content) is list
    assert choice.logprobs.content is choice.logprobs.content
    with pytest.raises(AttributeError, match="contents"):
        _ = choice.logprobs.contents


def test_a_response_does_not_keep_the_tokenizer():
    vocabulary = Vocabulary(TOKENIZER)
    choice, alive = choice_of([A, HALF], vocabulary), weakref.ref(vocabulary)
    del vocabulary
    assert alive() is None
    assert choice.logprobs == EXPECTED


def test_a_rollout_makes_no_object_for_a_token_that_the_collector_must_visit():
    before = tracked_objects()
    request, results = running([A, B] * 2000)
    assert tracked_objects() - before < 1000
    request.abort()
    row = Row(0, [A]).add_sampled(results[0].choices[0])
    assert tracked_objects() - before < 1000
    assert [list(top) for top in row.top_logprobs] == [[(B, -2.0)]] * 4000


def test_a_rollout_takes_a_choice_that_was_pickled():
    choice = pickle.loads(pickle.dumps(choice_of([A, HALF])))
    assert Row(0, [A]).add_sampled(choice).top_logprobs == [[(B, -2.0)]] * 2


@pytest.mark.parametrize(("stop", "is_late"), [(None, True), (["never"], False)])
def test_text_waits_for_the_end_unless_a_stop_string_needs_it(stop, is_late):
    vocabulary, calls = Vocabulary(TOKENIZER), []
    real_decode = vocabulary.decode
    vocabulary.decode = lambda ids: (calls.append(ids), real_decode(ids))[1]
    request, results = running([A, B, HALF], vocabulary, stop=stop)
    assert (not calls) == is_late
    request.abort()
    assert results[0].choices[0].text == "a b\ufffd"
