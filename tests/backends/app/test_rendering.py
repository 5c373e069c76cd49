"""How messages look, and where the controls are, in headless Chromium. The test writes the model's answers."""

import asyncio
import queue
import re
import socket

import pytest
from markdown_it.parser_inline import ParserInline
from playwright.sync_api import expect

from swiftlite.app.formulas import MARKS
from swiftlite.app.models import EngineModel
from swiftlite.app.rendering import Renderer
from tests.support import vision
from tests.support.engines import wait_until

CODE = '    def area(r):\n\n\treturn "$x$ <b>" * r  # ' + "a comment that is wider than any screen, " * 6
ANSWER = f"""<think>
Let me *see*.
</think>

## Roots
It is **easy**, and costs $5 or $6: \\(a_1 < b_1\\) and $c^2$.
$$
x = \\frac{{-b}}{{2a}}
- {" + ".join(["y"] * 60)}
$$

| a | b |
|---|---|
| `1` | 2 |

```python
{CODE}
```"""
HOSTILE = [
    '<img src="{url}/a" onerror="window.ran=1"><script>window.ran=1</script><script src="{url}/b"></script>',
    '<link rel=stylesheet href="{url}/c"><style>@import "{url}/d";</style><iframe src="{url}/e"></iframe>',
    '<meta http-equiv=refresh content="0;url={url}/f"><svg onload="window.ran=1"><image href="{url}/g"/></svg>',
    "![a]({url}/h) ![b][c] [d](javascript:window.ran=1) [e]({url}/i '\" onmouseover=\"window.ran=1')",
    "[c]: {url}/j",
    "</div>\r\r![a]({url}/k)\r\n\r\n<img src={url}/l>\u2028\u2028![a]({url}/m)",
    '```"><img src={url}/n>\n</code></pre>\n\n![a]({url}/o)\n```',
    '```mermaid\ngraph TD\nA["<img src={url}/p>"]\n```',
    r"$\includegraphics{{url}/q}$ $\href{javascript:window.ran=1}{a}$ $\htmlStyle{background:url({url}/r)}{a}$",
    "$$</span><img src={url}/s>\n\n![a]({url}/t)$$ %%%LATEX_BLOCK_0%%% ${window.ran=1} {{1}} &lt;b&gt;",
]


@pytest.fixture
def model(monkeypatch):
    """A queue of the pieces that the model writes. None ends an answer."""
    pieces = queue.SimpleQueue()

    async def answer(*arguments):
        text = ""
        while True:
            while pieces.empty():
                await asyncio.sleep(0.01)
            if (piece := pieces.get()) is None:
                break
            if isinstance(piece, Exception):
                raise piece
            text += piece
            yield text, None
        yield text, "length"

    monkeypatch.setattr(EngineModel, "answer", answer)
    return lambda *written: [*map(pieces.put, written)]


def overflows(locator):
    return locator.evaluate("element => element.scrollWidth > element.clientWidth")


@pytest.mark.parametrize("width", [1280, 390])
def test_markdown_code_formulas_a_thought_and_the_raw_text(engine, serve, open_tab, model, width):
    tab = open_tab(serve(engine).url)
    page, bot = tab.page, tab.page.locator("#chat .bot")
    page.set_viewport_size({"width": width, "height": 800})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    model(ANSWER[:14])
    tab.send("Solve $x^2$")
    expect(page.locator("#chat .user .katex")).to_be_visible()
    expect(bot.locator(".thought")).to_have_text("Let me")
    expect(bot.locator(".thought")).to_be_hidden()
    bot.get_by_text("Thought").click()
    model(ANSWER[14:])
    expect(bot.locator("h2")).to_have_text("Roots")
    expect(bot.locator(".thought em")).to_be_visible()
    expect(bot.locator("strong")).to_have_text("easy")
    expect(bot.locator("td")).to_have_text(["1", "2"])
    expect(bot.locator(".katex annotation")).to_have_text(["a_1 < b_1", "c^2", re.compile(r"x = \\frac.*\s- y")])
    expect(bot.locator(".katex-display .frac-line")).to_be_visible()
    assert "costs $5 or $6" in bot.inner_text()

    code = bot.locator("pre")
    assert "monospace" in code.locator("code").evaluate("code => getComputedStyle(code).fontFamily")
    assert overflows(code)
    assert not overflows(page.locator("#chat .bubble-wrap"))
    assert not overflows(page.locator("html"))
    code.evaluate("code => code.scrollLeft = 50")
    model("\n\nDone.", None)
    expect(bot.locator(".answer").last).to_have_text("Done.")
    assert code.evaluate("code => code.scrollLeft") == 50
    bot.get_by_role("button", name="Copy").click()
    expect(bot.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    page.get_by_label("Raw").check()
    expect(bot.locator(".rendered:visible")).to_have_count(0)
    expect(tab.answers).to_be_visible()
    assert tab.answers.inner_text() == ANSWER + "\n\nDone."
    page.get_by_label("Raw").uncheck()
    expect(tab.answers).to_be_hidden()


def test_no_text_runs_a_script_or_loads_from_another_host(engine, serve, browser, model):
    """The page's content policy is off, so that it cannot hide a fault. The other host is the test's own socket."""
    with socket.create_server(("127.0.0.1", 0)) as other, browser.new_context(bypass_csp=True) as context:
        url = f"http://127.0.0.1:{other.getsockname()[1]}"
        text = "\n\n".join(HOSTILE).replace("{url}", url)
        page, requested = context.new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(serve(engine).url)
        model(f"<think>{text}</think>{text}", None)
        page.locator("#message textarea").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("#chat .verbatim")).to_have_count(2)
        expect(page.locator("#retry")).to_be_enabled()
        page.locator("#chat summary").click()
        for link in page.locator("#chat a").all():
            assert link.get_attribute("href").startswith(url)
            assert link.get_attribute("onmouseover") is None
        expect(page.locator("#chat .bot .answer").first).to_have_text(text.partition("\n")[0])
        expect(page.locator("#chat .message :is(img, script, link, style, iframe, meta, image)")).to_have_count(0)
        page.get_by_label("Raw").check()
        raw = re.sub("\r\n?", "\n", text)
        assert page.locator("#chat .verbatim").all_text_contents() == [raw, f"<think>{raw}</think>{raw}"]
        assert page.evaluate("window.ran") is None
        assert not [address for address in requested if address.startswith(url)]
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()

        page.evaluate("url => { new Image().src = url }", url)  # and a request would have been seen
        other.settimeout(60)
        other.accept()[0].close()


def test_controls_stay_on_a_phones_screen(engine, serve, open_tab, model, tmp_path):
    tab = open_tab(serve(engine, takes_images=True).url)
    page = tab.page
    vision.picture(0).save(tmp_path / "a.png")
    page.set_viewport_size({"width": 844, "height": 390})
    wait_until(lambda: page.locator("#chat").bounding_box()["height"] > 280)

    model(RuntimeError("It went wrong. " * 80))
    tab.send("Hello\n" * 30)
    expect(tab.status).to_contain_text("It went wrong.")
    expect(tab.box).to_have_value("Hello\n" * 30)
    tab.attach(tmp_path / "a.png")
    for width, height in [(844, 390), (667, 375), (390, 664), (320, 568), (1280, 720)]:
        page.set_viewport_size({"width": width, "height": height})
        for control in ("#status", "#message", "#stop", "#retry", "#clear", "#raw"):
            expect(page.locator(control)).to_be_in_viewport(ratio=0.99)
        assert page.locator("#chat").bounding_box()["height"] > height / 5

    for is_dark in (False, True):
        page.evaluate("on => document.body.classList.toggle('dark', on)", is_dark)
        colour = tab.status.get_by_role("alert").evaluate("error => getComputedStyle(error).color")
        red, green, blue = map(int, re.findall(r"\d+", colour))
        assert red > max(green, blue) + 50


def test_typing_goes_on_after_enter_and_an_early_stop_says_so(engine, serve, open_tab, model):
    tab = open_tab(serve(engine).url)
    held = []
    tab.page.route("**/queue/join*", lambda route: held.append(route), times=1)  # a slow connection
    tab.send("One")
    tab.page.keyboard.type("Two")
    wait_until(lambda: tab.box.input_value() and held)
    held[0].continue_()
    model("First", None)
    expect(tab.status).to_have_text("Cut at the token limit.")
    expect(tab.questions).to_have_text(["One"])
    expect(tab.box).to_have_value("Two")

    def stop_early():
        expect(tab.answers.last).to_have_text("…")
        tab.press("stop")
        expect(tab.status).to_have_text("Stopped.")
        expect(tab.answers).to_have_text(["First"])

    def type_meanwhile(route):
        if route.request.post_data_json["fn_index"] == returning:
            tab.box.fill("Three")
        route.continue_()

    tab.press("retry")
    stop_early()
    events = tab.page.evaluate("gradio_config.dependencies")
    [returning] = [event["id"] for event in events if "unanswered" in str(event["api_name"])]
    tab.page.route("**/queue/join*", type_meanwhile)
    tab.box.press("Enter")
    stop_early()
    expect(tab.box).to_have_value("Two\nThree")


def rendered(html):
    blocks = re.findall(r'<div class="rendered [\w ]+" dir="auto">(.*)</div>', html)
    return "".join(blocks).replace("&#10;", "\n")


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5, or $6 with tax.",
        "It costs 7$ or 8$ abroad.",
        "From $ 5 = $ 5.00",
        "Use $HOME/$USER or ${A}/${B}.",
        "3*4=12 and 5*6=30, and x**2 + y**2 in __init__",
        "[1]: a source",
        r"$\frac{1$",
    ],
)
def test_text_that_only_looks_like_markup_loses_no_character(text):
    assert rendered(Renderer(str).answer(text)) == f"<p>{text}</p>"


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        (r"So \[ a*b*c \] holds", "a*b*c"),
        ("1. Then:\n   \\[\n   a\n   =\n   b\n   \\]", "a\n=\nb"),
        ("> $$\n> a \\\\[2pt]\n> + b\n> $$", "a \\\\[2pt]\n+ b"),
        ("\\begin{align*}\na\n\\end{align*}", "\\begin{align*}\na\n\\end{align*}"),
        (r"**It is $\$5$**", r"\$5"),
        ("If $ x_1 $ is", "x_1"),
        ("答案是$x$。", "x"),
    ],
)
def test_formulas_as_models_write_them(text, latex):
    [found] = re.split("|".join(MARKS), rendered(Renderer(str).answer(text)))[1::2]
    assert found.strip() == latex


def test_a_huge_text_is_escaped_and_not_parsed():
    assert rendered(Renderer(str).answer("<b>*a*\n" * 30_000)) == "&lt;b&gt;*a*\n" * 30_000


def test_a_user_can_paste_code_with_no_fence():
    html = Renderer(str).question("# a *b*\nif a:\n    b\n\n    - c")
    assert rendered(html) == "<p># a *b*\nif a:\n    b</p><p>    - c</p>"


def test_brackets_cost_no_search_for_a_link_and_links_still_work(monkeypatch):
    monkeypatch.setattr(ParserInline, "skipToken", lambda *_: pytest.fail("it searched for a label's end"))
    assert rendered(Renderer(str).answer("[" * 500 + "![a" * 500)) == f"<p>{'[' * 500}{'![a' * 500}</p>"
    monkeypatch.undo()
    assert rendered(Renderer(str).answer("[[a [1] `b`](/c)]")) == '<p>[<a href="/c">a [1] <code>b</code></a>]</p>'
