"""Tokenizers with the chat templates of models that think, and a model that does."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import chat_template_utils

from tests.support.models import scripted


def byte_tokenizer(template, eos="<|im_end|>"):
    """One token a byte, so that `<think>` comes in pieces, except for the template's control tokens."""
    first = ["<pad>", "<s>", eos]  # the last has the tiny models' EOS id
    alphabet = [*first, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    rules = Tokenizer(models.BPE({piece: rank for rank, piece in enumerate(alphabet)}, []))
    rules.pre_tokenizer, rules.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    rules.add_special_tokens([*first, *sorted(set(re.findall(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>", template)))])
    names = dict(zip(["pad_token", "bos_token", "eos_token"], first, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=rules, chat_template=template, **names)


def thinker():
    """A model that thinks "Hm" without end, and says "Yes" once its thought is closed; and its tokenizer."""
    tokenizer = byte_tokenizer(chat_template_utils.qwen3_chat_template)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.add_tokens(["Hm", "Yes"])
    return scripted(tokenizer.encode("</think>Yes<|im_end|>\n<think>HmHm")), tokenizer
