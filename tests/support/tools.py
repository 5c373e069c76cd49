"""Tokenizers with the chat templates of real models, as TRL keeps them."""

import re
from importlib.resources import files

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

_OTHER_TOKEN = re.compile(r"\[/?[A-Z_]{4,}\]|</s>|\uff5cDSML\uff5c")
_TAG = re.compile(r"</?(?:tool_call|arg_key|arg_value|think)>")

CHAT_TEMPLATES = {
    file.name.removesuffix(".jinja"): file.read_text()
    for file in sorted((files("trl") / "chat_templates").iterdir(), key=str)
    if file.name.endswith(".jinja") and "training" not in file.name
}


def tool_tokenizer(family):
    """With TRL's response template."""
    return chat_template_utils.add_response_schema(stock_tokenizer(family))


def stock_tokenizer(family, *, has_tags=False):
    """One token a byte, so that every delimiter comes in pieces, except for the template's control tokens.

    With `has_tags`, such as `<tool_call>` are tokens too, and are not special, as in the real checkpoints.
    """
    template = CHAT_TEMPLATES[family]
    tokenizer = byte_tokenizer(template, eos="</s>" if family.startswith("mistral") else "<|im_end|>")
    tokenizer.add_tokens(sorted(set(_OTHER_TOKEN.findall(template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_TAG.findall(template))) if has_tags else [])
    return tokenizer


def caller():
    """A model that answers any chat with `PIECES`, and its tokenizer."""
    tokenizer = stock_tokenizer("qwen3")
    tokenizer.add_tokens(PIECES)
    return scripted([*tokenizer.encode("\n"), *tokenizer.convert_tokens_to_ids([*PIECES, "<|im_end|>"])]), tokenizer
