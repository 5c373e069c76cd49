"""Tokenizers that can read tool calls, with the chat and response templates of real models, as TRL keeps them."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import chat_template_utils

from tests.support.models import scripted

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A forecast.", "parameters": _PARAMETERS}}]

# Qwen3's answer with two calls, in pieces that all differ, so that a scripted model can write it.
PIECES = [
    *("Let me look.\n", "<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": "Bern"}}\n', "</tool_call>"),
    *("\n<tool_", 'call>\n{"name": "weather", "arguments": ', '{"city": "Oslo", "days": 2}}\n</tool_', "call>"),
]
ARGUMENTS = [{"city": "Bern"}, {"city": "Oslo", "days": 2}]

_CONTROL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>")


def tool_tokenizer(family):
    """One token a byte, so that every delimiter comes in pieces, except for the template's control tokens."""
    template = getattr(chat_template_utils, f"{family}_chat_template")
    first = ["<pad>", "<s>", "<|im_end|>"]  # the last has the tiny models' EOS id
    alphabet = [*first, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    rules = Tokenizer(models.BPE({piece: rank for rank, piece in enumerate(alphabet)}, []))
    rules.pre_tokenizer, rules.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    rules.add_special_tokens([*first, *sorted(set(_CONTROL_TOKEN.findall(template)))])
    names = dict(zip(["pad_token", "bos_token", "eos_token"], first, strict=True))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=rules, chat_template=template, **names)
    return chat_template_utils.add_response_schema(tokenizer)


def caller():
    """A model that answers any chat with `PIECES`, and its tokenizer."""
    tokenizer = tool_tokenizer("qwen3")
    tokenizer.add_tokens(PIECES)
    return scripted([*tokenizer.encode("\n"), *tokenizer.convert_tokens_to_ids([*PIECES, "<|im_end|>"])]), tokenizer
