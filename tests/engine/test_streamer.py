"""The streamer against the tokenizer's own decoding of the whole answer, for three kinds of tokenizer."""

from functools import cache

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from infer_engines.streamer import TokenStreamer
from infer_engines.tokenization.vocabulary import Vocabulary
from tests.support import models

TEXTS = st.lists(st.sampled_from([*"ab .,\n", "  ", "the", "é", "\u95eb", "\U0001f9a9", "\ufffd"])).map("".join)
KINDS = pytest.mark.parametrize("kind", ["byte-level", "byte-fallback", "unigram"])


def byte_fallback_tokenizer():
    """Like Llama 2's: a word carries its space, the first loses it, and an unknown character is spelt in bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁abthe.,", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    tokenizer = Tokenizer(BPE({piece: rank for rank, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@cache
def tokenizer_of(kind):
    if kind == "byte-fallback":
        return byte_fallback_tokenizer()
    return AutoTokenizer.from_pretrained(models.FLAN if kind == "unigram" else models.SMOL)


@cache
def vocabulary_of(kind):
    return Vocabulary(tokenizer_of(kind))


def encode(kind, text):
    return tokenizer_of(kind).encode(text, add_special_tokens=False)


def decode(kind, token_ids):
    return tokenizer_of(kind).decode(token_ids, clean_up_tokenization_spaces=False)


def stream(kind, token_ids, stops=(), **options):
    streamer = TokenStreamer(vocabulary_of(kind), stops, **options)
    pieces = []
    for token_id in token_ids:
        pieces.append(streamer.push(token_id))
        if streamer.stopped:
            break
    return pieces, streamer.flush()


def streamed(*arguments, **options):
    pieces, rest = stream(*arguments, **options)
    return "".join(pieces) + rest


@KINDS
@given(text=TEXTS)
def test_pieces_add_up_to_the_whole_decoding(kind, text):
    token_ids = encode(kind, text)
    assert streamed(kind, token_ids) == decode(kind, token_ids)


@KINDS
@given(text=TEXTS)
@example(text="\ufffd" * 5 + "é")
def test_continuation_of_raw_text_keeps_its_leading_space(kind, text):
    prompt, answer = encode(kind, "b"), encode(kind, text)
    assert decode(kind, prompt) + streamed(kind, answer, continues_text=True) == decode(kind, prompt + answer)


@given(token_ids=st.lists(st.integers(17, 260) | st.sampled_from([10813, 33331, 24211]) | st.integers(0, 49151)))
def test_any_ids_add_up_though_their_bytes_are_not_text(token_ids):
    assert streamed("byte-level", token_ids) == decode("byte-level", token_ids)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_character_comes_out_with_its_last_byte(kind):
    pieces, rest = stream(kind, encode(kind, "a\U0001f9a9\u95eb"))
    assert ([piece for piece in pieces if piece], pieces[-1], rest) == (["a", "\U0001f9a9", "\u95eb"], "\u95eb", "")


@KINDS
@given(text=TEXTS, stops=st.lists(st.text("ab .t\u95eb", min_size=1, max_size=3), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_and_ids_end_with_it(kind, text, stops):
    token_ids = encode(kind, text)
    pieces, rest = stream(kind, token_ids, stops)
    for count in range(len(token_ids) + 1):
        so_far = decode(kind, token_ids[:count])
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            assert ("".join(pieces) + rest, len(pieces)) == (so_far[: min(found)], count)
            return
    assert "".join(pieces) + rest == decode(kind, token_ids)


@pytest.mark.parametrize("unit", [[2229], [24211], [116], [10813]], ids=str)  # " word", U+FFFD, and two parts
def test_work_for_a_token_does_not_grow_with_the_answer(unit, monkeypatch):
    vocabulary = vocabulary_of("byte-level")
    widths, real_decode = [], vocabulary.decode
    monkeypatch.setattr(vocabulary, "decode", lambda ids: (widths.append(len(ids)), real_decode(ids))[1])
    assert streamed("byte-level", unit * 1000, ["wordy"]) == decode("byte-level", unit * 1000)
    assert max(widths) <= 32
    assert len(widths) <= 3 * 1000


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@given(text=TEXTS)
def test_pieces_of_bytes_spell_the_text(kind, text):
    spelt = b"".join(map(vocabulary_of(kind).piece, encode(kind, text))).decode()
    assert spelt == (f" {text}" if text and kind == "byte-fallback" else text)
