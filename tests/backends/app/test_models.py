"""What reaches the model, without a browser. A stand-in plays the OpenAI-compatible server."""

import asyncio
import base64
import contextlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from PIL import Image

from swiftlite import RequestConfig, SwiftliteError
from swiftlite.app import records
from swiftlite.app.conversation import Conversation, Question, Turn
from swiftlite.app.models import EngineModel
from swiftlite.app.openai_model import OpenAIServer
from swiftlite.app.page import Page, PageOptions
from swiftlite.app.rendering import Renderer
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.cli.app import AppFlags, open_model, private_gradio
from swiftlite.templates.prompting import Prompting
from tests.backends.remote.proxy import Proxy
from tests.support import vision
from tests.support.engines import PATIENCE, load_of, wait_until
from tests.support.files import chat
from tests.support.servers import served

SHORT = RequestConfig(max_tokens=4, temperature=0)


@pytest.fixture
def run(threads):
    """On a thread, since Playwright keeps an event loop running on the main one."""
    return lambda coroutine: threads.submit(asyncio.run, coroutine).result(PATIENCE)


async def ask(conversation, text, *images, config=SHORT, system=""):
    async for _ in conversation.ask(Question(text, images), system, config):
        pass
    return conversation.error or conversation.turns[-1].answer


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == f"{self.server.root}/models":
            self.reply(200, json.dumps({"data": [{"id": name} for name in self.server.names]}))
        else:
            self.reply(404, "<h1>Not found</h1>", "text/html")

    def do_POST(self):
        self.server.asked.append((self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        if isinstance(choices := self.server.choices, str):
            self.reply(400, json.dumps({"error": {"message": choices}}))
            return
        events = [json.dumps(each if "error" in each else {"choices": [each]}, ensure_ascii=False) for each in choices]
        self.reply(200, "".join(f": ping\r\n\r\ndata: {event}\r\n\r\n" for event in events), "text/event-stream")

    def reply(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def stand_in():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.url, server.root, server.names, server.asked = f"http://127.0.0.1:{server.server_port}", "/v1", ["a"], []
        server.choices = [
            {"delta": {"role": "assistant", "reasoning_content": "Hm."}},
            {"delta": {"content": "Yes\u2028"}},
            {"delta": {"content": None}, "finish_reason": "stop"},
        ]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_another_server_gets_the_chat_its_images_and_no_key_from_the_environment(stand_in, run, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private\nauthorization: private")
    (picture := vision.picture()).save(tmp_path / "a.bmp")
    with open_model(AppFlags(base_url=stand_in.url, top_k=5, stop_words=("x",))) as (model, takes_images):
        conversation = Conversation(model)
        assert (model.name, takes_images) == ("a", False)
        assert run(ask(conversation, "The <image> tag", config=model.config)) == "<think>Hm.</think>Yes\u2028"
        run(ask(conversation, "Is <image> red?", tmp_path / "a.bmp", config=model.config, system="Be brief."))
    headers, body = stand_in.asked[-1]
    assert "private" not in str(headers)
    before, image, after = body["messages"].pop()["content"]
    assert (before["text"], after["text"]) == ("Is ", " red?")
    assert (
        Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].split(",")[1]))).tobytes() == picture.tobytes()
    )
    messages = chat("The <image> tag", "Yes\u2028", system="Be brief.")
    assert body == {"model": "a", "messages": messages, "stream": True, "temperature": 1, "top_k": 5, "stop": ["x"]}


def test_another_servers_failures_are_shown_and_lose_nothing(stand_in, run, tmp_path):
    stand_in.root, stand_in.names = "/v1beta/openai", ["a", "b"]
    with open_model(AppFlags(base_url=stand_in.url + stand_in.root, model=("b",))) as (model, _):
        conversation = Conversation(model)
        stand_in.choices.pop()
        assert "ended too soon" in str(run(ask(conversation, "One")))
        stand_in.choices = [{"error": {"message": "Out of memory."}}]
        assert str(run(ask(conversation, "Two"))).endswith("answered: Out of memory.")
        stand_in.choices = "The context is full."
        assert str(run(ask(conversation, "Two"))).endswith("answered: The context is full.")
        (tmp_path / "notes.png").write_text("no image")
        assert "image 'notes.png': it is corrupt" in str(run(ask(conversation, "Two", tmp_path / "notes.png")))
    assert [turn.answer for turn in conversation.turns] == ["<think>Hm.</think>Yes\u2028"]
    assert (conversation.unanswered.text, stand_in.asked[0][1]["model"]) == ("Two", "b")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "lists a, b: name one with --model"),
        ({"template": "qwen"}, "--template needs swift deploy"),
        ({"adapters": ("b",)}, "--adapters needs swift deploy"),
        ({"regex": "a+"}, "--regex needs swift deploy"),
        ({"base_url": "localhost:8000"}, "takes a server's URL"),
    ],
)
def test_what_another_server_cannot_do_is_refused(stand_in, flags, cause):
    stand_in.names = ["a", "b"]
    with pytest.raises(SwiftliteError, match=cause), open_model(AppFlags(**{"base_url": stand_in.url} | flags)):
        pass


@pytest.mark.parametrize("stream", [True, False])
def test_openais_api_gives_the_engines_answer_and_stop_ends_the_work(engine, run, monkeypatch, stream):
    monkeypatch.setattr(OpenAIServer, "is_swift_deploy", False)

    async def stop_an_endless_answer(conversation):
        asking = asyncio.create_task(ask(conversation, "More", config=RequestConfig(temperature=0)))
        await asyncio.to_thread(wait_until, lambda: load_of(engine))
        await asyncio.gather(conversation.stop(), asking)

    with served(engine, api_key="k", defaults=RequestConfig(ignore_eos=True)) as server:
        with pytest.raises(SwiftliteError, match="as --api_key"), open_model(AppFlags(base_url=server.url)):
            pass
        with open_model(AppFlags(base_url=server.url, api_key="k", stream=stream)) as (model, _):
            conversation = Conversation(model)
            assert run(ask(conversation, "One")) == engine.infer(["One"], SHORT)[0].choices[0].message.content
            run(stop_an_endless_answer(conversation))
            wait_until(lambda: not load_of(engine))


def test_tabs_share_one_new_engine_once_the_server_is_back(engine, run):
    async def both_ask():
        return await asyncio.gather(*(ask(conversation, "One") for conversation in conversations))

    with (
        served(engine) as first,
        served(engine) as second,
        contextlib.closing(Proxy(first.url)) as address,
        open_model(AppFlags(base_url=address.url)) as (model, _),
    ):
        conversations = [Conversation(model), Conversation(model)]
        address.bytes_left = 0
        assert "connection to the server" in str(run(ask(conversations[0], "One")))
        address.target = second.url
        address.cut()
        assert run(both_ask()) == 2 * [engine.infer(["One"], SHORT)[0].choices[0].message.content]
        assert model.restarts == 1


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl"])
def test_a_tag_without_its_image_is_text_and_a_corrupt_image_has_its_name(load, run, tmp_path, family):
    model, processor = vision.tiny_vlm(family)
    engine = load(model, tokenizer=processor)
    conversation = Conversation(EngineModel(BatchRunner(engine, SHORT, Prompting()), "tiny"))
    (picture := vision.picture()).save(tmp_path / "a.png")
    (tmp_path / "my notes.png").write_text("no image")

    first = run(ask(conversation, "What is the <image> tag?"))
    second = run(ask(conversation, f"Is <image> like <image> or {engine.vision.marker}?", tmp_path / "a.png"))
    spaced = engine.vision.marker[:-1] + " >"
    messages = vision.chat(["What is the <image > tag?"], [first], [picture, f"Is <image > like <image > or {spaced}?"])
    assert second == engine.infer([{"messages": messages}], SHORT)[0].choices[0].message.content
    assert "image 2 of 2 ('my notes.png'): it is corrupt" in str(run(ask(conversation, "", tmp_path / "my notes.png")))


def test_a_tabs_record_can_name_only_uploads(engine, tmp_path):
    (uploads := tmp_path / "uploads").mkdir()
    images = [uploads / "a.png", tmp_path / "b.png", uploads / ".." / "b.png"]
    for image in images:
        image.touch()
    turn = {"text": "Q", "images": [*map(str, images), f"{uploads}/c.png"], "answer": "A", "finish_reason": "stop"}
    conversation = Conversation(EngineModel(BatchRunner(engine, SHORT, Prompting()), "tiny"))
    records.restore(conversation, {"turns": [turn]}, uploads)
    assert (conversation.turns[0].question.images, conversation.lost_images) == (
        (images[0],),
        ["b.png", "b.png", "c.png"],
    )


@pytest.mark.parametrize(
    ("thinks", "ending", "folds"), [(True, None, 1), (True, "length", 1), (True, "stop", 0), (False, None, 0)]
)
def test_a_thought_that_the_prompt_opens_is_folded_before_it_ends(engine, monkeypatch, thinks, ending, folds):
    template = "{{ messages[0].content }}<think>\n{% if not enable_thinking %}</think>{% endif %}"
    monkeypatch.setattr(engine.tokenizer, "chat_template", template)
    model = EngineModel(BatchRunner(engine, SHORT, Prompting(enable_thinking=thinks)), "tiny")
    _, answer = Renderer(str).messages(Turn(Question("Q"), "Let me", ending), model.thought_opening)
    html = answer["content"][0]["text"]
    assert (html.count("rendered thought"), html.count("rendered answer")) == (folds, 1 - folds)
    assert html.endswith('"verbatim">Let me</div>')


@pytest.fixture
def page(engine):
    model = EngineModel(BatchRunner(engine, SHORT, Prompting()), "tiny")
    with private_gradio() as uploads:
        yield Page(model, PageOptions("tiny", False), uploads)


TAB = SimpleNamespace(session_hash="tab")
RECORD = {"turns": [{"text": "Q", "images": [], "answer": "A", "finish_reason": "stop"}]}


def test_an_event_without_the_record_does_not_hide_it_after_a_restart(page, run):
    assert run(page._take_unanswered(TAB)) == {}
    assert run(page._stop(TAB, RECORD))[page._record]["turns"] == RECORD["turns"]


def test_slow_rendering_stalls_no_other_event_and_undoes_no_clear(page, run, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def slow(self, *arguments):
        entered.set()
        assert release.wait(PATIENCE / 2)
        return ""

    async def scenario():
        viewing = asyncio.create_task(page._view(page._conversation(TAB, RECORD)))
        await asyncio.to_thread(entered.wait, PATIENCE)
        await page._clear(TAB)
        release.set()
        return await viewing

    monkeypatch.setattr(Renderer, "answer", slow)
    frame = run(scenario())
    assert (frame[page._chat], frame[page._record]["turns"]) == ([], [])
