"""The streamer against the tokenizer's own decoding of the whole answer, for three kinds of tokenizer."""

from functools import cache, partial

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE, WordLevel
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
    assert max(widths, default=0) <= 32
    assert len(widths) <= 3 * 1000


@KINDS
def test_a_word_is_decoded_once_however_often_it_comes(kind, monkeypatch):
    token_ids, vocabulary = encode(kind, "a b the " * 200), vocabulary_of(kind)
    calls, real_decode = [], vocabulary.decode
    monkeypatch.setattr(vocabulary, "decode", lambda ids: (calls.append(ids), real_decode(ids))[1])
    assert streamed(kind, token_ids) == decode(kind, token_ids)
    assert len(calls) <= 2 * len(set(token_ids)) + 4


class Shouting(PreTrainedTokenizerFast):
    def _decode(self, *arguments, **options):
        return super()._decode(*arguments, **options).replace("a b", "a B")


class Reversing:
    def decode_chain(self, tokens):
        return [token[::-1] for token in tokens]


def stripping(**sides):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", **sides)]
    return decoders.Sequence(steps)


DECODERS = {
    "none": None,
    "byte-level": decoders.ByteLevel(),
    "metaspace": decoders.Metaspace(),
    "byte-fallback": stripping(left=1),
    "two spaces stripped": stripping(left=2),
    "word-piece": decoders.WordPiece(),
    "suffix": decoders.BPEDecoder(),
    "repeats dropped": decoders.CTC(),
    "in Python": decoders.Decoder.custom(Reversing()),
    "a subclass's": None,
}
SPELLINGS = ["a", "b", "▁", "▁a", "Ġb", "##b", "b</w>", ".", "Ã", "©", "\ufffd", "<0x41>", "<0xEF>", "<0xBF>", "<0xBD>"]


@cache
def vocabularies_with(name):
    """Ours, and one that decodes every token through transformers."""
    words = Tokenizer(WordLevel({spelling: rank for rank, spelling in enumerate(SPELLINGS)}))
    tokenizer = (Shouting if name == "a subclass's" else PreTrainedTokenizerFast)(tokenizer_object=words)
    if DECODERS[name] is not None:
        tokenizer.backend_tokenizer.decoder = DECODERS[name]
    plain = Vocabulary(tokenizer)
    plain.fixed_text = lambda token_id: ""
    plain.decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return Vocabulary(tokenizer), plain


@pytest.mark.parametrize("name", DECODERS)
@given(token_ids=st.lists(st.integers(0, len(SPELLINGS))), continues_text=st.booleans())  # one id is unknown
@example(token_ids=[0, 1, 1, 6, 6, 2, 3, 0, 0], continues_text=False)
@example(token_ids=[14, 12, 13, 14, 11], continues_text=True)
def test_shortcuts_change_no_piece_of_text(name, token_ids, continues_text):
    ours, plain = vocabularies_with(name)
    fast, late, slow = (TokenStreamer(each, continues_text=continues_text) for each in (ours, ours, plain))
    pieces = [*map(slow.push, token_ids), slow.flush()]
    assert [*map(fast.push, token_ids), fast.flush()] == pieces
    assert late.push_all(token_ids) + late.flush() == "".join(pieces)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@given(text=TEXTS)
def test_pieces_of_bytes_spell_the_text(kind, text):
    spelt = b"".join(map(vocabulary_of(kind).piece, encode(kind, text))).decode()
    assert spelt == (f" {text}" if text and kind == "byte-fallback" else text)
