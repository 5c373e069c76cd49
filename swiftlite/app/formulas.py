"""A markdown-it plugin that finds LaTeX, in the delimiters that models write, and marks it for Gradio's KaTeX."""

import html
import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

# Unicode's noncharacters, so that KaTeX takes only what is marked here, and never a price or a shell variable.
MARKS = ("\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3")
DELIMITERS: list[dict[str, str | bool]] = [
    {"left": MARKS[0], "right": MARKS[1], "display": False},
    {"left": MARKS[2], "right": MARKS[3], "display": True},
]

# The limits keep a text that opens many formulas and closes none from taking quadratic time.
_MAX_LINES = 60
_DISPLAY = re.compile(
    r"\$\$(?P<dollars>[^`]{1,4000}?)\$\$"
    r"|\\\[(?P<brackets>(?:(?!\\\[)\\.|[^`\\]){1,4000}?)\\\]"
    r"|(?P<whole>\\begin\{(?P<name>[a-zA-Z]+\*?)\}[^`]{1,4000}?\\end\{(?P=name)\})",
    re.DOTALL,
)
_INLINE = re.compile(
    r"\\\((?P<parentheses>(?:(?!\\\()\\.|[^`\\]){1,1000}?)\\\)"
    r"|\$(?!\s)(?P<dollars>(?:\\.|[^$`\\]){1,1000})(?<!\s)\$(?![0-9A-Za-z{(])"  # not "$5 or $6", nor "$HOME/$USER"
    r"|\$ (?P<padded>(?=[^$]{0,1000}[\\^_=])[^$`\n]{1,1000}) \$(?! ?\d)",
    re.DOTALL,
)


def formulas(parser: MarkdownIt) -> None:
    parser.block.ruler.before("fence", "formula", _block, {"alt": ["paragraph", "list", "blockquote"]})
    parser.inline.ruler.before("escape", "formula", _inline)


def _block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, where one that starts with a minus is no list."""
    start = state.bMarks[first] + state.tShift[first]
    if state.is_code_block(first) or not state.src.startswith(("$$", "\\[", "\\begin{"), start):
        return False
    lines = state.getLines(first, min(end, first + _MAX_LINES), state.blkIndent, False).lstrip()
    match = _DISPLAY.match(lines)
    if not match or lines[match.end() :].partition("\n")[0].strip() or not (marked := _marked(match)):
        return False
    if not silent:
        state.push("html_block", "", 0).content = marked
        state.line = first + match[0].count("\n") + 1
    return True


def _inline(state: StateInline, silent: bool) -> bool:
    span = state.src, state.pos, state.posMax
    match = _DISPLAY.match(*span) or _INLINE.match(*span)
    if not match or not (marked := _marked(match)):
        return False
    if not silent:
        state.push("html_inline", "", 0).content = marked
    state.pos = match.end()
    return True


def _marked(match: re.Match[str]) -> str | None:
    """None if a brace is left open, since KaTeX would not find the formula's end."""
    latex = next(filter(None, match.groups()))
    unescaped = re.sub(r"\\.", "", latex, flags=re.DOTALL)
    if unescaped.count("{") > unescaped.count("}"):
        return None
    left, right = MARKS[2:] if match.re is _DISPLAY else MARKS[:2]
    return f'<span class="formula">{left}{html.escape(latex)} {right}</span>'
