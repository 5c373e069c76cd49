"""A dropped connection and a restart of either server, in Chromium."""

import contextlib

import pytest
from playwright.sync_api import expect

from swiftlite import EngineError, RequestConfig, load_engine
from swiftlite.cli.app import AppFlags, open_model
from swiftlite.server.models import Model
from tests.backends.remote.proxy import Proxy
from tests.support import models, vision
from tests.support.engines import load_of, wait_until
from tests.support.files import chat
from tests.support.servers import served


def system_box(tab):
    return tab.page.locator("#system textarea")


def test_a_dropped_connection_keeps_the_chat_the_draft_and_the_settings(engine, serve, open_tab):
    site = serve(engine, ignore_eos=True)
    with contextlib.closing(Proxy(site.url)) as tunnel:
        tab = open_tab(tunnel.url)
        tab.control("max_new_tokens").fill("3")
        tab.ask("One")
        tab.control("max_new_tokens").fill("200000")
        tab.send("Two")
        tab.page.keyboard.type("Dra")  # at once, and none of it is deleted
        expect(tab.answers).to_have_count(2)
        tab.see_the_answer_grow()
        tab.page.route("**/app_id", lambda route: route.abort())
        tunnel.cut()
        expect(tab.page.get_by_text("Connection to the server was lost")).to_be_visible()
        shown = tab.answers.all_text_contents()
        tab.page.keyboard.type("ft")
        system_box(tab).fill("Be brief.")
        tab.control("max_new_tokens").fill("4")
        tab.page.unroute("**/app_id")

        expect(tab.status).to_contain_text("cut short when the page lost its connection")
        assert tab.answers.all_text_contents() == shown
        expect(tab.box).to_have_value("Draft")
        expect(system_box(tab)).to_have_value("Be brief.")
        wait_until(lambda: not load_of(engine))

        tab.page.route(
            "**/queue/join*", lambda route: route.abort() if "Draft" in route.request.post_data else route.fallback()
        )
        with tab.page.expect_event("load"):
            tab.box.press("Enter")  # it never arrives
        tab.page.unroute("**/queue/join*")
        expect(tab.box).to_have_value("Draft")
        expect(tab.answers).to_have_count(2)
        tab.ask("Three")
        request, config = site.asked[-1]
        first, second = site.asked[1][0].messages[1]["content"], request.messages[4]["content"]
        assert second
        assert (request.messages, config.max_tokens) == (
            chat("One", first, "Two", second, "Three", system="Be brief."),
            4,
        )

        tab.press("clear")
        expect(tab.answers).to_have_count(0)
        tab.page.reload()
        expect(system_box(tab)).to_have_value("Be brief.")
        assert (tab.answers.count(), tab.box.input_value()) == (0, "")


def test_a_restart_keeps_the_chat_and_names_the_images_that_are_gone(load, tmp_path, serve, open_tab):
    model, processor = vision.tiny_vlm("smolvlm")
    engine = load(model, tokenizer=processor)
    for seed, name in enumerate(["sent.png", "draft.png"]):
        vision.picture(seed).save(tmp_path / name)
    first = serve(engine, takes_images=True, max_tokens=3)
    with contextlib.closing(Proxy(first.url)) as address:
        tab = open_tab(address.url)
        tab.attach(tmp_path / "sent.png")
        tab.ask("One")
        tab.attach(tmp_path / "draft.png")
        tab.box.fill("Two")
        tab.page.reload()
        expect(tab.page.locator("#chat .user img")).to_have_count(1)
        expect(tab.page.locator("#message .thumbnail-item")).to_have_count(1)

        second = serve(engine, takes_images=True, max_tokens=2, system="New.")
        address.target = second.url
        address.cut()
        expect(tab.status).to_contain_text("attach them again: draft.png, sent.png")
        expect(tab.box).to_have_value("Two")
        expect(tab.control("max_new_tokens")).to_have_value("2")
        tab.ask("Two")
        messages = second.asked[-1][0].messages
        assert messages == chat("One", answer := messages[2]["content"], "Two", system="New.")

        third = serve(engine, takes_images=True, max_tokens=2)  # which gets a message before the tab has noticed it
        tab.page.route("**/app_id", lambda route: route.abort())
        address.target = third.url
        address.cut()
        tab.ask("Three")
        assert third.asked[-1][0].messages[:4] == chat("One", answer, "Two", system="New.")
        expect(tab.status).to_contain_text("sent.png")


def test_a_refused_message_returns_and_a_chat_over_the_browsers_quota_is_said_to_be_gone(engine, serve, open_tab):
    tab = open_tab(serve(engine, max_tokens=2).url)
    tab.ask("word " * 300)
    tab.page.route("**/queue/join*", lambda route: route.fulfill(status=413, body="Too large."), times=1)
    tab.send("Draft")
    expect(tab.box).to_have_value("Draft")
    tab.page.evaluate("""() => {
        sessionStorage.clear();
        sessionStorage.setItem("room", "x".repeat(500));
        for (let size = 2 ** 23; size >= 1; size /= 2) try { sessionStorage.setItem(size, "x".repeat(size)); } catch {}
        sessionStorage.removeItem("room");
    }""")
    tab.page.reload()
    expect(tab.status).to_contain_text("The conversation is gone")
    expect(tab.box).to_have_value("Draft")


def test_the_page_reconnects_to_a_restarted_server_and_a_trainer_does_not(load, engine, tmp_path, show, open_tab):
    other = load(models.save(models.tiny(), tmp_path, do_sample=True, temperature=1.5, repetition_penalty=1.9))
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as first:
        address = stack.enter_context(contextlib.closing(Proxy(first.enter_context(served(engine)).url)))
        trainer = stack.enter_context(load_engine(address.url, backend="remote"))
        model, _ = stack.enter_context(open_model(AppFlags(base_url=address.url, max_new_tokens=8)))
        tab = open_tab(show(model).url)
        tab.ask("One")
        [one] = engine.infer(["One"], RequestConfig(max_tokens=8))

        address.target = stack.enter_context(served(other, base=Model("other"))).url
        address.cut()
        first.close()
        as_the_sliders_show = RequestConfig(max_tokens=8, temperature=0, repetition_penalty=1.0)
        messages = chat("One", one.choices[0].message.content, "Two")
        [expected] = other.infer([{"messages": messages}], as_the_sliders_show)
        assert tab.ask("Two") == expected.choices[0].message.content
        expect(tab.status).to_contain_text("The server has restarted. Its model is now other.")
        for _ in range(2):
            with pytest.raises(EngineError, match="load a new engine"):
                trainer.infer(["One"])
