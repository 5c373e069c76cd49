"""What each key may do, the routes as an operator uses them, and what is refused."""

import contextlib
import copy
import re

import pytest
from PIL import Image

from infer_engines.backends.remote import messages
from infer_engines.backends.remote.http import HttpTransport
from infer_engines.backends.remote.messages import Operation
from infer_engines.images.decoding import read_image
from swiftlite import AdapterRequest, Capability, InferRequest, InvalidRequestError, UnsupportedError, load_engine
from swiftlite.server.models import Model
from tests.backends.remote.conftest import word_tokenizer
from tests.backends.remote.target import ADMIN_KEY
from tests.support import models, oracle, vision
from tests.support.engines import ENDLESS, PATIENCE, probe, request, rollout, wait_until

OPERATIONS = [*(each for each in vars(messages).values() if isinstance(each, Operation)), messages.bucket_of("0")]
ADMIN_ROUTES = [f"/{each.path}" for each in OPERATIONS if each.path.startswith("admin/")]
ENGINE_ROUTES = [f"/{each.path}" for each in OPERATIONS if each.path.startswith("engine/")]


def test_admin_routes_exist_only_with_an_admin_key(serve, connect, post, old):
    server = serve(admin_key=None)
    assert {post(server, route)[0] for route in ADMIN_ROUTES} == {404}
    with pytest.raises(UnsupportedError, match="--admin_key"):
        connect(server)
    oracle.assert_matches(old, probe(connect(server, admin_key=None)))


def test_api_key_generates_and_controls_nothing(serve, connect, post, old, tmp_path):
    server = serve(api_key="for-all")
    assert {post(server, route, key="for-all")[0] for route in ADMIN_ROUTES} == {401}
    assert {post(server, route, key="wrong")[0] for route in ENGINE_ROUTES} == {401}
    for api_key, admin_key, named in [(None, None, "api"), ("for-all", "for-all", "admin"), (None, "wrong", "admin")]:
        with pytest.raises(InvalidRequestError, match=f"key is missing or wrong.* as {named}_key=$"):
            connect(server, api_key=api_key, admin_key=admin_key)
    engine = connect(server, api_key="for-all", admin_key=None)
    oracle.assert_matches(old, probe(engine))
    assert engine.capabilities.isdisjoint({Capability.WEIGHT_UPDATE, Capability.SLEEP, Capability.WEIGHT_READ_BACK})
    calls = lambda: engine.update_weights(old), engine.sleep, engine.flush_cache, lambda: probe(engine, "a", tmp_path)
    for call in calls:
        with pytest.raises(UnsupportedError, match=r"remote.*admin_key="):
            call()


def test_operator_posts_to_the_routes(server, connect, post):
    engine = connect(server)
    probe(engine)
    assert probe(engine)[0].usage.cached_tokens > 0
    assert post(server, "/admin/flush_cache") == (200, {})
    assert probe(engine)[0].usage.cached_tokens == 0
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    assert post(server, "/admin/abort") == (200, {})
    assert list(stream)[-1].choices[0].finish_reason == "abort"
    for body in ({"levle": 2}, {"level": 3}, b"{"):
        assert (post(server, "/admin/sleep", body)[0], server.service.state()) == (400, "ok")
    assert (post(server, "/admin/sleep", {"level": 2})[0], server.service.state()) == (200, "asleep")
    assert (post(server, "/admin/wake_up")[0], server.service.state()) == (200, "awaiting_weights")


def test_operators_abort_reaches_what_a_client_has_queued(server, connect, post, old):
    engine = connect(server)
    at_once = engine.core.backend.client._max_jobs
    streams = [engine.stream(request(), ENDLESS) for _ in range(at_once + 8)]
    wait_until(lambda: server.service.admission.admitted == at_once)
    assert post(server, "/admin/abort") == (200, {})
    assert {list(stream)[-1].choices[0].finish_reason for stream in streams} == {"abort"}
    wait_until(lambda: server.service.admission.admitted == 0)
    oracle.assert_matches(old, probe(engine))


def test_servers_own_adapter_is_picked_by_name(serve, connect, old, tmp_path):
    saved, sent = (models.with_lora(models.small(), seed) for seed in (1, 2))
    saved.save_pretrained(tmp_path)
    engine = connect(serve(old, Model("sft", adapter=AdapterRequest("sft", tmp_path))))
    oracle.assert_matches(saved, probe(engine, "sft"))
    engine.update_weights(sent, adapter="sft")
    oracle.assert_matches(sent, probe(engine, "sft"))
    with pytest.raises(InvalidRequestError, match="served model's own name"):
        engine.update_weights(sent, adapter="tiny")


def test_tokenizer_and_limits_come_from_the_server_unless_given(serve, connect):
    tokenizer = word_tokenizer()
    tokenizer.response_template = {"start_anchor": "assistant", "fields": {"content": {"content": "text"}}}
    server = serve(tokenizer=tokenizer)
    engine, local = connect(server), server.service.engine
    assert engine.tokenizer.response_template == tokenizer.response_template
    assert engine.max_model_len == models.CONTEXT
    assert engine.core.backend.info.unsampleable_ids == local.core.backend.info.unsampleable_ids
    assert engine.infer(["w7 w8"], rollout())[0].prompt_token_ids == [1, 7, 8]
    own = word_tokenizer()
    own.chat_template = "{{ messages[0].content }} w9"
    assert connect(server, tokenizer=own).infer(["w7"], rollout())[0].prompt_token_ids == [7, 9]


def test_wrong_options_are_named(server, connect, old):
    refusals = {
        "dtype.*float32": {"dtype": "bfloat16"},
        "share_weights": {"share_weights": True},
        "timeout": {"timeout": 0},
        "transport": {"transport": "pickle"},
        "shared_memory": {"shared_memory": "no"},
        "bucket_bytes": {"bucket_bytes": 2**40},
        "^api_key must be printable ASCII with no spaces, and not empty$": {"api_key": "secret\n"},
    }
    for cause, options in refusals.items():
        with pytest.raises((InvalidRequestError, UnsupportedError), match=cause):
            connect(server, **options)
    for model in (old, server.url.replace("//", "//user:secret@")):
        with pytest.raises(InvalidRequestError, match="server's URL") as raised:
            load_engine(model, "remote")
        assert "secret" not in str(raised.value)


def test_malformed_job_fails_alone(server, post):
    good = {"token_ids": [5, 6], "images": [], "config": {"max_tokens": 1}}
    bad = [
        {"token_ids": [10**6]},
        {"config": {"n": 10**9}},
        {"config": {"temprature": 1}},
        {"config": None},
        {"images": ["absent"]},
        {"config": [1]},
        {"token_ids": ["5"]},
        {"score": {"start": 1, "temperature": 1}},
        {"config": None, "score": {"start": 2, "temperature": 1}},
        {"config": None, "score": {"start": 1, "temperature": 0}},
    ]
    with contextlib.closing(HttpTransport(server.url, None, ADMIN_KEY, PATIENCE)) as transport:
        opened, stream = transport.open(messages.SESSION, messages.Request())

        def submit(jobs, **fields):
            return post(server, "/engine/submit", {"session": opened.session, "jobs": jobs, **fields})

        for jobs in (None, [3], [{"spec": good}], [{"id": 0, "spec": good}] * 2):
            status, reply = submit(jobs)
            assert (status, reply["error"]["code"]) == (400, "invalid_value")
        status, reply = submit([{"id": 0, "spec": good}], images=[{"digest": "a", "base64": "./picture.png"}])
        assert (status, reply["error"]["message"]) == (400, "an image must be a file in base64")
        submit([{"id": n, "spec": good | change} for n, change in enumerate([*bad, {}])])
        outcomes = {}
        while len(outcomes) <= len(bad):
            outcomes |= {ending.job_id: ending.outcome for ending in stream.read(messages.SessionEvent).event.endings}
        assert [outcomes[n].code for n in range(len(bad))] == ["invalid_value"] * len(bad)
        assert outcomes[len(bad)] == "finished"
        wait_until(lambda: server.service.admission.admitted == 0)


def test_images_are_split_to_fit_the_body_limit_and_one_over_it_fails_alone(serve, connect):
    model, processor = vision.tiny_vlm("llava")
    engine = connect(serve(model, tokenizer=processor, max_body_bytes=40_000))
    noisy = [Image.effect_noise((side, side), 60).convert("RGB") for side in (*[60] * 8, 400)]
    chats = [vision.chat([image, "Hi"]) for image in noisy]
    *responses, error = engine.infer([*map(InferRequest, chats)], rollout(max_tokens=2), return_exceptions=True)
    vision.assert_matches(model, processor, chats[:-1], responses)
    assert isinstance(error, InvalidRequestError)
    assert "limit of 40,000 bytes: send less, or raise the server's --max_body_bytes" in str(error)


def test_file_travels_as_it_is_unless_a_png_is_smaller(serve, connect):
    model, processor = vision.tiny_vlm("llava")
    engine = connect(serve(model, tokenizer=processor, max_body_bytes=100_000))
    photo = vision.encoded(Image.effect_noise((400, 400), 10).convert("RGB"), "JPEG", quality=50)
    bitmap = vision.encoded(vision.picture(size=(400, 400)), "BMP")
    pixels = [read_image(photo), read_image(bitmap)]
    assert min(len(vision.encoded(pixels[0])), len(bitmap)) > 100_000
    responses = engine.infer([InferRequest(vision.chat([photo, bitmap, "Hi"]))], rollout(max_tokens=2))
    vision.assert_matches(model, processor, [vision.chat([*pixels, "Hi"])], responses)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("llava", {"resample": Image.Resampling.BILINEAR}), ("qwen2_vl", {"merge_size": 1})],
    ids=["other pixels", "other tokens"],
)
def test_image_that_the_client_processes_otherwise_is_refused(serve, connect, kind, setting):
    model, processor = vision.tiny_vlm(kind)
    server, own = serve(model, tokenizer=processor), copy.deepcopy(processor)
    chat = vision.chat([vision.picture(), "Hi"])
    responses = connect(server, tokenizer=own).infer([InferRequest(chat)], rollout(max_tokens=2))
    vision.assert_matches(model, own, [chat], responses)
    vars(own.image_processor).update(setting)
    engine = connect(server, tokenizer=own)
    error, text = engine.infer([InferRequest(chat), "Hi"], rollout(max_tokens=2), return_exceptions=True)
    assert isinstance(error, InvalidRequestError)
    assert re.search(r"other pixel inputs.*tokenizer=.*transformers \d.*torchvision", str(error))
    assert text.choices[0].token_ids
    with pytest.raises(InvalidRequestError, match="other pixel inputs"):
        engine.score([InferRequest(chat)])
