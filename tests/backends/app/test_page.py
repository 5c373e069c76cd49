"""The page in headless Chromium, over real engines."""

import asyncio
import copy
import re

from PIL import Image
from playwright.sync_api import expect

from swiftlite import RequestConfig
from swiftlite.app.conversation import Conversation
from tests.support import models, vision
from tests.support.engines import assert_idle, load_of, wait_until
from tests.support.files import chat

MARKUP = (
    '  <img src=x onerror="window.ran=1"><script>window.ran=1</script> <b>&amp;</b> ${window.ran=1} {{1}}\n\n'
    "\t![a]({url}/a.png) [b]({url}/b) <link rel=stylesheet href={url}/c.css> $$x^2$$ `d` \\n **e**\n"
    "```mermaid\ngraph TD\n```\n "
)


def as_a_browser_reads(text):
    return re.sub("\r\n?", "\n", text).replace("\0", "")


def wait_for_idle(engine):
    wait_until(lambda: not load_of(engine))
    assert_idle(engine)


def test_stop_clear_and_closing_the_tab_each_end_the_work(engine, serve, open_tab):
    site = serve(engine, ignore_eos=True)
    tab = open_tab(site.url)
    expect(tab.page.locator("#message [data-testid=upload-button]")).to_have_count(0)

    tab.send("One")
    tab.see_the_answer_grow()
    assert load_of(engine) == 1
    tab.box.fill("Typed meanwhile")
    tab.press("stop")
    expect(tab.status).to_have_text("Stopped.")
    wait_for_idle(engine)
    stopped = tab.finished_answer()
    expect(tab.box).to_have_value("Typed meanwhile")

    tab.send("Two")
    expect(tab.answers).to_have_count(2)
    tab.see_the_answer_grow()
    messages = site.asked[-1][0].messages
    assert messages == chat("One", messages[1]["content"], "Two")
    assert stopped == as_a_browser_reads(messages[1]["content"])
    tab.press("clear")
    expect(tab.answers).to_have_count(0)
    wait_for_idle(engine)

    tab.send("Three")
    tab.see_the_answer_grow()
    assert site.asked[-1][0].messages == chat("Three")
    tab.close()
    wait_for_idle(engine)


def test_next_message_is_taken_before_the_browser_has_seen_the_last_answer_end(engine, serve, open_tab, monkeypatch):
    ask = Conversation.ask

    async def slow_to_end(conversation, *arguments):
        async for step in ask(conversation, *arguments):
            yield step
        while len(site.asked) < 4 and not tab.page.is_closed():
            await asyncio.sleep(0.05)

    monkeypatch.setattr(Conversation, "ask", slow_to_end)
    site = serve(engine, max_tokens=2, temperature=1.0)
    tab = open_tab(site.url)
    tab.ask("One")
    tab.ask("Two")
    for _ in range(2):
        answer = tab.finished_answer()
        tab.press("retry")
        expect(tab.answers.last).not_to_have_text(answer)
    wait_until(lambda: len(site.asked) == 4)


def test_answer_arrives_though_the_stream_of_events_closes_just_after_the_message(engine, serve, open_tab):
    """Gradio's server sends this when no event is pending, and a busy browser may read it after its next has joined."""
    tab = open_tab(serve(engine, max_tokens=2).url)
    closing = {"content_type": "text/event-stream", "body": 'data: {"msg": "close_stream"}\n\n'}
    tab.page.route("**/queue/data*", lambda route: route.fulfill(**closing), times=1)
    assert tab.ask("One")


def test_an_uploaded_image_is_answered_stopped_and_remembered(load, tmp_path, serve, open_tab):
    model, processor = vision.tiny_vlm("smolvlm")
    model.config.text_config.max_position_embeddings = 2**18
    engine = load(model, tokenizer=processor, kv_cache_bytes=2**29)
    site = serve(engine, takes_images=True, ignore_eos=True)
    first, second = vision.picture(0), vision.picture(1, (64, 96))
    first.save(tmp_path / "first one é.png")
    second.save(tmp_path / "second.png")
    (tmp_path / "notes.png").write_text("no image")
    tab = open_tab(site.url)

    def greedy(*contents):
        inputs = vision.processed(processor, vision.chat(*contents))
        ids = model.generate(**inputs, max_new_tokens=16, min_new_tokens=16, suppress_tokens=[3])
        return processor.decode(ids[0, -16:], skip_special_tokens=True).rstrip("\ufffd")

    tab.attach(tmp_path / "first one é.png")
    tab.send("One")
    tab.see_the_answer_grow()
    tab.page.wait_for_function("document.querySelector('#chat .user img')?.naturalWidth == 96")
    expect(tab.answers.last).to_have_text(re.compile(".{16}", re.DOTALL))
    tab.press("stop")
    expect(tab.status).to_have_text("Stopped.")
    wait_for_idle(engine)
    shown = tab.finished_answer()
    expect(tab.page.get_by_role("button", name=re.compile("share", re.IGNORECASE))).to_have_count(0)

    tab.attach(tmp_path / "notes.png")
    tab.send("Two")
    expect(tab.status).to_contain_text("cannot use image 2 of 2")
    expect(tab.box).to_have_value("Two")
    tab.page.locator("#message .thumbnail-wrapper").hover()
    tab.page.locator("#message .delete-button").click()

    tab.control("max_new_tokens").fill("2")
    tab.attach(tmp_path / "second.png")
    tab.ask("Two")
    request = site.asked[-1][0]
    assert [message["content"] for message in request.messages[::2]] == ["<image>One", "<image>Two"]
    assert [Image.open(path).tobytes() for path in request.images] == [first.tobytes(), second.tobytes()]
    stopped = request.messages[1]["content"]
    assert [stopped.startswith(greedy([image, "One"])) for image in (first, second)] == [True, False]
    assert shown == as_a_browser_reads(stopped)

    tab.page.reload()
    expect(tab.answers).to_have_count(2)
    expect(tab.page.locator("#message .thumbnail-item")).to_have_count(0)  # a sent image is no part of the draft


def test_two_users_generate_at_once_and_apart(engine, serve, open_tab):
    site = serve(engine, ignore_eos=True)
    ann, bob = open_tab(site.url), open_tab(site.url)
    ann.send("I am Ann")
    ann.see_the_answer_grow()
    bob.send("I am Bob")
    bob.see_the_answer_grow()
    assert load_of(engine) == 2
    assert [request.messages for request, _ in site.asked] == [chat("I am Ann"), chat("I am Bob")]

    ann.press("clear")
    wait_until(lambda: load_of(engine) == 1)
    bob.see_the_answer_grow()
    assert (ann.questions.all_text_contents(), bob.questions.all_text_contents()) == ([], ["I am Bob"])
    bob.press("stop")
    wait_for_idle(engine)


def test_markup_is_shown_and_sent_as_it_was_written(load, serve, open_tab):
    """The model writes its markup as one added token. Any address is that of the test's own server."""
    tokenizer = copy.deepcopy(models.smol_tokenizer())
    markup = MARKUP.replace("{url}", "/loaded")
    tokenizer.add_tokens([markup])
    opening = tokenizer.encode("assistant\n")[-1]
    model = models.scripted([opening, 1000, models.EOS])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for table in (model.model.embed_tokens.weight.data, model.lm_head.weight.data):
        table[[1000, -1]] = table[[-1, 1000]]  # the added token takes that place in the script
    site = serve(load(model, tokenizer=tokenizer))
    tab = open_tab(site.url)
    requested = []
    tab.page.on("request", lambda request: requested.append(request.url))

    typed = markup.replace("**e**", "**f**")
    assert tab.ask(typed) == markup
    assert tab.questions.all_text_contents() == [typed]
    tab.ask("Again")
    assert site.asked[-1][0].messages == chat(typed, markup, "Again")
    expect(tab.page.locator("#chat .verbatim *")).to_have_count(0)
    assert tab.page.evaluate("window.ran") is None
    assert not [url for url in requested if "loaded" in url or url.endswith("/x")]


def test_controls_retry_and_the_system_prompt(load, tmp_path, serve, open_tab):
    saved = {"do_sample": True, "temperature": 0.7, "top_k": 500, "top_p": 0.875, "max_new_tokens": 9}
    engine = load(models.save(models.tiny(), tmp_path, **saved))
    site = serve(engine, system="Be brief.", top_p=0.955, seed=0)
    tab = open_tab(site.url)
    starts = {"temperature": "0.7", "top_k": "500", "top_p": "0.955", "max_new_tokens": "9", "repetition_penalty": "1"}
    assert {name: tab.control(name).input_value() for name in starts} == starts
    expect(tab.page.locator("#system textarea")).to_have_value("Be brief.")

    first = tab.ask("Hello")
    expect(tab.status).to_have_text("Cut at the token limit.")
    tab.press("retry")
    expect(tab.answers).not_to_have_text([first])
    wait_until(lambda: len(site.asked) == 2)
    request, config = site.asked[1]
    second = engine.infer([request], config)[0].choices[0].message.content
    expect(tab.answers).to_have_text([second])
    assert tab.finished_answer() != first
    for request, config in site.asked:
        assert request.messages == chat("Hello", system="Be brief.")
        assert config == RequestConfig(top_p=0.955, seed=config.seed)

    tab.page.locator("#system textarea").fill("Be long.")
    tab.control("temperature").fill("0")
    tab.control("max_new_tokens").fill("12")
    messages = chat("Hello", second, "More", system="Be long.")
    [expected] = engine.infer([{"messages": messages}], RequestConfig(temperature=0, max_tokens=12))
    third = tab.ask("More")
    assert (site.asked[2][0].messages, third) == (messages, expected.choices[0].message.content)


def test_an_error_shows_and_loses_nothing(load, checkpoint, serve, open_tab):
    site = serve(load(checkpoint, max_model_len=200), max_tokens=3)
    tab = open_tab(site.url)
    first = tab.ask("Hello")

    long = "many words " * 400
    tab.box.focus()
    tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.page.evaluate("text => navigator.clipboard.writeText(text)", long)
    tab.box.press("ControlOrMeta+v")
    expect(tab.box).to_have_value(long)
    tab.box.press("Enter")
    expect(tab.status).to_contain_text("the context (max_model_len) is 200")
    expect(tab.box).to_have_value(long)
    expect(tab.questions).to_have_count(1)

    tab.ask("Short")
    assert site.asked[-1][0].messages == chat("Hello", first, "Short")
    expect(tab.box).to_have_value("")
