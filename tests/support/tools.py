"""Tokenizers that can read tool calls, with the chat and response templates of real models, as TRL keeps them."""

from trl import chat_template_utils

from tests.support.models import scripted
from tests.support.reasoning import byte_tokenizer

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A forecast.", "parameters": _PARAMETERS}}]

# Qwen3's answer with two calls, in pieces that all differ, so that a scripted model can write it.
PIECES = [
    *("Let me look.\n", "<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": "Bern"}}\n', "</tool_call>"),
    *("\n<tool_", 'call>\n{"name": "weather", "arguments": ', '{"city": "Oslo", "days": 2}}\n</tool_', "call>"),
]
ARGUMENTS = [{"city": "Bern"}, {"city": "Oslo", "days": 2}]


def tool_tokenizer(family):
    tokenizer = byte_tokenizer(getattr(chat_template_utils, f"{family}_chat_template"))
    return chat_template_utils.add_response_schema(tokenizer)


def caller():
    """A model that answers any chat with `PIECES`, and its tokenizer."""
    tokenizer = tool_tokenizer("qwen3")
    tokenizer.add_tokens(PIECES)
    return scripted([*tokenizer.encode("\n"), *tokenizer.convert_tokens_to_ids([*PIECES, "<|im_end|>"])]), tokenizer
