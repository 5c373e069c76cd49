"""How each family of models writes a tool call, for checkpoints whose tokenizer has no `response_template`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

from infer_engines.tokenization.chat_template import SAMPLE_ARGUMENTS, SAMPLE_TOOL, ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PROSE = "(prose)"  # a field whose delimiters are no part of the content

_LINES = "(lines)"  # Python calls, one to a line, for which transformers has no parser
_BAR, _LOW = "\uff5c", "\u2581"  # DeepSeek's tokens have these for "|" and "_"
_DSML = f"{_BAR}DSML{_BAR}"


def _deepseek(name: str) -> str:
    return f"<{_BAR}{name.replace(' ', _LOW)}{_BAR}>"


@dataclass(frozen=True)
class Tags:
    """Around one argument, whose value is a bare string or JSON. KEY stands for its name."""

    before: str
    after: str
    before_json: str | None = None  # if it differs
    empty: str = ""  # what stands in place of the arguments of a call that has none


@dataclass(frozen=True)
class Spelling:
    """What a grammar needs to write calls. They are `start`, each call with `between` them, and `end`."""

    before: str  # a call's arguments. NAME stands for the tool's
    after: str
    arguments: Tags | Literal["json", "gemma"] = "json"
    start: str = ""
    between: str = ""
    end: str = ""
    trigger: str | None = None  # the first text of the calls, if it can mean nothing else
    is_as_in_template: bool = True


@dataclass(frozen=True)
class CallSyntax:
    family: str
    field: Mapping[str, Any]  # `tool_calls`, in transformers' response templates
    spelling: Spelling | None = None
    ends_turn: bool = False  # a call does, so a turn has at most one
    header: str | None = None  # a pattern for what starts a message of prose, where a turn may have several

    @property
    def response_template(self) -> dict[str, Any]:
        """It reads none of the prompt, and knows no thought, which is taken out before it."""
        prose = {PROSE: {"open_pattern": self.header, "close_pattern": r"<\|end\|>", "repeats": True}}
        return {"start_anchor_pattern": r"\Z", "fields": {"tool_calls": self.field, **(prose if self.header else {})}}


_NAME = r"(?P<name>[\w.:-]+)"
_VERBATIM = {"name": "text", "args": {"strip": False}}  # the spaces around a string may be a program's indentation


def _field(
    opening: str, closing: str, content: str = "json", *, is_list: bool = False, **options: Any
) -> dict[str, Any]:
    """The content is a call's arguments if the opening has its name, and otherwise a whole call or a list of them."""
    call: object = "{content}"
    if is_list or _NAME in opening:
        call = {"name": "{name}", "arguments": "{arguments}" if is_list else "{content}"}
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": content,
        "content_args": options,
        "repeats": True,
        "transform": {"function": call},
        "transform_each": is_list,
    }


def _glm(family: str, gap: str) -> CallSyntax:
    tag = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    field = _field(rf"\n?<tool_call>{_NAME}", r"</tool_call>\s*", "xml-inline", tag_pattern=tag, value_parser=_VERBATIM)
    tags = Tags(f"<arg_key>KEY</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    spelling = Spelling(f"<tool_call>NAME{gap}", "</tool_call>", tags, between=gap, trigger="<tool_call>")
    return CallSyntax(family, field, spelling)


def _deepseek_v3(family: str, before: str, after: str, between: str) -> CallSyntax:
    start, end = _deepseek("tool calls begin"), _deepseek("tool calls end")
    before, after = _deepseek("tool call begin") + before, after + _deepseek("tool call end")
    field = _field(f"(?:{start})?{before.replace('NAME', _NAME)}", rf"{after}\s*(?:{end})?")
    return CallSyntax(family, field, Spelling(before, after, "json", start, between, end, start))


SYNTAXES = (
    CallSyntax(
        "Qwen2.5, Qwen3, Hermes",
        _field(r"\n?<tool_call>\s*(?=\{)", r"</tool_call>\s*"),
        Spelling('<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>", between="\n", trigger="<tool_call>"),
    ),
    CallSyntax(
        "Qwen3.5, Qwen3-Coder, Nemotron 3",
        _field(
            rf"\n{{0,2}}<tool_call>\s*<function={_NAME}>",
            r"</tool_call>\s*",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            value_parser=_VERBATIM,
        ),
        Spelling(
            "<tool_call>\n<function=NAME>\n",
            "</function>\n</tool_call>",
            Tags("<parameter=KEY>\n", "\n</parameter>\n"),
            between="\n",
            trigger="<tool_call>",
        ),
    ),
    _glm("GLM-4.5", "\n"),
    _glm("GLM-4.7, GLM-5", ""),
    CallSyntax(
        "Llama 3",
        _field(
            rf'(?:<\|python_tag\|>)?\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"parameters":',
            r"\}\s*(?:<\|\w+\|>|\Z)",
        ),
        Spelling('{"name": "NAME", "parameters": ', "}"),
        ends_turn=True,
    ),
    CallSyntax(
        "gpt-oss",  # its chat template names the tool before the channel, and the model does so after it
        _field(
            rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? to=functions\.{_NAME}"
            r"(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*<\|message\|>",
            r"<\|\w+\|>",
        ),
        Spelling("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", "", is_as_in_template=False),
        ends_turn=True,
        header=r"(?:<\|start\|>assistant)?<\|channel\|>(?:commentary|final)<\|message\|>",
    ),
    CallSyntax(
        "Gemma 4",
        _field(rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]),
        Spelling("<|tool_call>call:NAME", "<tool_call|>", "gemma", trigger="<|tool_call>"),
    ),
    _deepseek_v3("DeepSeek-V3, R1", f"function{_deepseek('tool sep')}NAME\n```json\n", "\n```", "\n"),
    _deepseek_v3("DeepSeek-V3.1", f"NAME{_deepseek('tool sep')}", "", ""),
    CallSyntax(
        "DeepSeek-V4.1",
        _field(
            rf'(?:\n{{0,2}}<{_DSML} calls>\s*)?<{_DSML} invoke name="{_NAME}">',
            rf"</{_DSML} invoke>\s*(?:</{_DSML} calls>|(?=<{_DSML} invoke)|\Z)",
            "xml-inline",
            tag_pattern=rf'<{_DSML} parameter name="(?P<key>[^"]+)" string="(?P<bare>\w+)">(?P<value>.*?)</{_DSML} ',
            value_parser_by={"group": "bare", "parsers": {"true": _VERBATIM, "false": {"name": "json"}}},
        ),
        Spelling(
            f'<{_DSML} invoke name="NAME">\n',
            f"</{_DSML} invoke>",
            Tags(
                f'<{_DSML} parameter name="KEY" string="true">',
                f"</{_DSML} parameter>\n",
                f'<{_DSML} parameter name="KEY" string="false">',
                empty="\n",
            ),
            start=f"<{_DSML} calls>\n",
            between="\n",
            end=f"\n</{_DSML} calls>",
            trigger=f"<{_DSML} calls>",
        ),
    ),
    CallSyntax(
        "Mistral",
        _field(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]", r"</s>|(?=\[TOOL_CALLS\])"),
        Spelling("[TOOL_CALLS]NAME[ARGS]", "", trigger="[TOOL_CALLS]"),
    ),
    CallSyntax("Mistral Nemo", _field(r"\[TOOL_CALLS\]\s*(?=\[)", r"</s>", is_list=True)),
    CallSyntax("LFM2.5", _field(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list", is_list=True)),
    CallSyntax(
        "OLMo 3", _field("<function_calls>", "</function_calls>", "text") | {"transform": {_LINES: "{content}"}}
    ),
)

_FOUND: WeakKeyDictionary[Any, dict[str, CallSyntax | None]] = WeakKeyDictionary()
_SAMPLES: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


def calls_in(value: Any) -> list[Any]:
    """Of what the response parser makes of one region."""
    if isinstance(value, Mapping) and _LINES in value:
        from transformers.utils.chat_parsing.content_parsers import parse_content

        listed = re.sub(r"\)[ \t]*\n", "),", value[_LINES])  # a string has no bare line break
        value = parse_content(f"[{listed}]", "python-call-list", {})
    return value if isinstance(value, list) else [value]


def sample_call(tokenizer: PreTrainedTokenizerBase, chat_template: str | None) -> str:
    samples, key = _SAMPLES.setdefault(tokenizer, {}), str(chat_template or tokenizer.chat_template)
    if key not in samples:
        samples[key] = ChatTemplate(tokenizer, "", chat_template).sample_call
    return samples[key]


def syntax_of(tokenizer: PreTrainedTokenizerBase, chat_template: str | None = None) -> CallSyntax | None:
    """The one that reads back a call as the chat template wrote it. A checkpoint's name or class would only hint."""
    found, key = _FOUND.setdefault(tokenizer, {}), str(chat_template or tokenizer.chat_template)
    if key not in found:
        text = sample_call(tokenizer, chat_template)
        readers = [syntax for syntax in SYNTAXES if _reads_sample(tokenizer, syntax, text)]
        spelt = [syntax for syntax in readers if _spells_sample(syntax, text)]
        found[key] = spelt[0] if spelt else replace(readers[0], spelling=None) if readers else None
    return found[key]


def _reads_sample(tokenizer: PreTrainedTokenizerBase, syntax: CallSyntax, text: str) -> bool:
    try:
        parser = tokenizer.get_response_parser(syntax.response_template, prefix="", tools=[SAMPLE_TOOL])
        parser.feed(text)
        [value] = parser.finalize()[0]["tool_calls"]
        [call] = calls_in(value)
        return json.dumps(call.get("function", call)["arguments"]) == json.dumps(SAMPLE_ARGUMENTS)
    except Exception:  # the text is another family's, or transformers is too old to parse it
        return False


def _spells_sample(syntax: CallSyntax, text: str) -> bool:
    if (spelling := syntax.spelling) is None:
        return False
    return not spelling.is_as_in_template or spelling.before.replace("NAME", SAMPLE_TOOL["function"]["name"]) in text
