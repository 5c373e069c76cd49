"""A message as HTML, both rendered and raw. The page's switch only chooses which of the two is visible.

Every tag is made here, and none comes from the text. Gradio passes HTML through its Markdown untouched if no blank line
is in it, and redraws only the blocks that changed. So each block is one line, and what a user has selected, scrolled
or unfolded stays while the answer grows.
"""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from infer_engines.tokenization.reasoning import split_text
from swiftlite.app.conversation import Turn
from swiftlite.app.formulas import MARKS, formulas

_CACHED_MESSAGES = 1024
_MAX_CHARACTERS = 200_000  # more would take seconds for each frame
_WITHOUT_MARKS = str.maketrans(dict.fromkeys(MARKS, "\ufffd"))
_LINE_BREAK = re.compile(r"\r\n?|\n")
_NOT_MARKUP = re.compile(
    r"(?<=[0-9A-Za-z)])\*\*?(?=[0-9A-Za-z(])|__[a-z_]{1,40}__"  # 2*3*4, x**2, __init__
    r"|\[(?!(?:[^\[\]]|\[[^\[\]]*+\])*+\]\()"  # it starts no link, which the parser is slow to find out
)


class Renderer:
    def __init__(self, translate: Callable[[str], str]) -> None:
        self._fold = f'<details class="rendered fold"><summary>{translate("Thought")}</summary></details>'
        labels = f"<span>{translate('Copy')}</span><span>{translate('Copied')}</span>"
        self._copy_button = f'<button class="copy">{labels}</button>'
        # An image would be fetched, and a link's definition would not be shown.
        self._answers = MarkdownIt("js-default", {"breaks": True, "maxNesting": 30}).disable(["image", "reference"])
        self._answers.use(formulas)
        self._answers.inline.ruler.before("emphasis", "not_markup", _not_markup)
        # People paste code and logs with no fence, which the rest of Markdown would garble.
        self._questions = MarkdownIt("zero").enable(["fence", "backticks"]).use(formulas)
        self._questions.core.ruler.after("block", "indentation", _keep_indentation)
        for parser in (self._answers, self._questions):
            for kind in ("fence", "code_block"):
                parser.add_render_rule(kind, lambda _, tokens, index, *rest: self._code(tokens[index]))
            parser.parse("a")  # the first use compiles its rules, which two threads must not do at once
        # Every frame has the whole history.
        self._cached = lru_cache(_CACHED_MESSAGES)(lambda render, *arguments: render(*arguments))

    def messages(self, turn: Turn, thought_opening: str = "") -> list[dict[str, Any]]:
        """As `gr.Chatbot` takes them. If the model ends its turn inside the prompt's thought, that is its answer."""
        opening = thought_opening if turn.answer and turn.finish_reason != "stop" else ""
        images = [{"path": str(image)} for image in turn.question.images]
        question = self._cached(self.question, turn.question.text)
        if turn.finish_reason:
            answer = self._cached(self.answer, turn.answer, opening)
        else:
            answer = self.answer(turn.answer or "…", opening)
        return [
            {"role": "user", "content": [*images, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]

    def question(self, text: str) -> str:
        text = text.translate(_WITHOUT_MARKS)
        return _message([*_blocks(self._questions, text, "question")], text)

    def answer(self, text: str, thought_opening: str = "") -> str:
        text = text.translate(_WITHOUT_MARKS)
        thought, answer = split_text(thought_opening + text)
        folded = [self._fold, *_blocks(self._answers, thought, "thought")] if thought else []
        return _message([*folded, *_blocks(self._answers, answer, "answer")], text)

    def _code(self, token: Token) -> str:
        language = html.escape(token.info.strip())
        code = html.escape(token.content.removesuffix("\n"))
        header = f"<header><span>{language}</span>{self._copy_button}</header>"
        return f'<div class="listing">{header}<pre tabindex="0"><code>{code}</code></pre></div>'


def escaped(text: str) -> str:
    """For `gr.HTML`, so also the marks of the templates that Gradio runs over it."""
    return html.escape(text).replace("{", "&#123;").replace("$", "&#36;").replace("`", "&#96;")


def _message(blocks: Sequence[str], text: str) -> str:
    raw = f'<div class="verbatim">{html.escape(text)}</div>'
    # Gradio's placeholders for formulas start with percent signs.
    return "\n\n".join(_LINE_BREAK.sub("&#10;", block).replace("%%%", "&#37;" * 3) for block in [*blocks, raw])


def _blocks(parser: MarkdownIt, text: str, kind: str) -> Iterator[str]:
    if len(text) > _MAX_CHARACTERS:
        yield f'<div class="rendered {kind} plain" dir="auto">{html.escape(text)}</div>'
        return
    tokens, start = parser.parse(text), 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            body = parser.renderer.render(tokens[start:end], parser.options, {})
            yield f'<div class="rendered {kind}" dir="auto">{body.rstrip()}</div>'
            start = end


def _not_markup(state: StateInline, silent: bool) -> bool:
    if not (match := _NOT_MARKUP.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _keep_indentation(state: StateCore) -> None:
    lines = state.src.split("\n")
    for token in state.tokens:
        if token.type == "inline" and token.map:
            token.content = "\n".join(lines[slice(*token.map)])
