"""Who gets in, and that a request's slot and blocks come back however it ends."""

import http.client

import pytest

from swiftlite import EngineError, InvalidRequestError
from swiftlite.server import bodies
from swiftlite.server.settings import Settings
from tests.support.engines import PATIENCE, assert_idle, wait_until
from tests.support.servers import CHAT, COMPLETIONS, HELLO, events_of, refusal, served

SHORT, ENDLESS = HELLO | {"max_tokens": 1}, HELLO | {"ignore_eos": True}


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_frees_its_slot_and_blocks(server, engine, stream):
    left, tokens = server.metric("http_requests_total", status="499"), server.metric("generated_tokens_total")
    with server.begin(COMPLETIONS, {"prompt": ["a", "b"], "n": 2, "max_tokens": 10**5, "stream": stream}):
        wait_until(lambda: engine.stats().running == 4)
        assert server.metric("kv_blocks_used") > 0
        assert server.metric("requests_admitted") == 1
    wait_until(server.is_idle)
    assert server.metric("http_requests_total", status="499") == left + 1
    assert server.metric("generated_tokens_total") >= tokens + 4


def test_client_that_leaves_or_stalls_inside_its_body(server, monkeypatch):
    with server.begin(CHAT, SHORT, withheld=1):
        wait_until(lambda: server.service.admission.admitted == 1)
    wait_until(server.is_idle)
    monkeypatch.setattr(bodies, "SILENCE_SECONDS", 0.05)
    with server.begin(CHAT, SHORT, withheld=1) as connection, response_on(connection) as response:
        assert response.status == 408


def test_client_that_stays_and_never_reads(server, engine, monkeypatch):
    with server.begin(CHAT, ENDLESS | {"stream": True, "n": 4, "logprobs": True, "top_logprobs": 1000}):
        wait_until(lambda: engine.stats().running)
        monkeypatch.setattr(bodies, "SILENCE_SECONDS", 0.05)
        wait_until(lambda: not server.service.admission.admitted)
        wait_until(server.is_idle)


def test_full_queue_answers_429_until_a_slot_is_free(engine):
    with served(engine, max_requests=2) as server, server.begin(CHAT, ENDLESS):
        with server.begin(CHAT, ENDLESS | {"stream": True}):
            wait_until(lambda: engine.stats().running == 2)
            response = server.post(CHAT, SHORT)
            assert (*refusal(response), response.headers["retry-after"]) == (429, "queue_full", "1")
            assert server.get("/health").status_code == 200
        wait_until(lambda: server.service.admission.admitted == 1)
        assert server.post(CHAT, SHORT).status_code == 200
    assert_idle(engine)


def test_abort_ends_an_answer_with_its_tokens(server, engine, threads):
    answer = threads.submit(server.post, CHAT, ENDLESS | {"stream": True, "return_token_ids": True})
    wait_until(lambda: engine.stats().running)
    engine.abort()
    choices = [event["choices"][0] for event in events_of(answer.result(PATIENCE).text)]
    assert choices[0]["token_ids"]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["abort"]


def test_engines_failure_is_a_500_or_the_last_event(server, engine, monkeypatch):
    with server.begin(CHAT, ENDLESS | {"stream": True}) as connection, response_on(connection) as response:
        monkeypatch.setattr(engine.core.backend, "step", lambda: 1 / 0)
        *chunks, last = events_of(response.read().decode())
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert last["error"]["code"] == "engine_error"
    assert refusal(server.post(CHAT, SHORT | {"stream": True})) == (500, "engine_error")
    monkeypatch.undo()
    assert server.post(CHAT, SHORT).status_code == 200


def test_health_follows_the_engine(load, reference):
    engine = load(reference, share_weights=False)
    with served(engine) as server:
        engine.sleep(level=2)
        assert server.get("/health").json() == {"status": "asleep"}
        assert refusal(server.post(CHAT, SHORT)) == (503, "engine_unavailable")
        engine.wake_up()
        assert server.get("/health").json() == {"status": "awaiting_weights"}
        assert refusal(server.post(CHAT, SHORT | {"stream": True})) == (503, "engine_unavailable")
        engine.update_weights(reference, version=7)
        assert server.get("/health").json() == {"status": "ok"}
        assert server.post(CHAT, SHORT | {"return_token_ids": True}).json()["choices"][0]["weight_versions"] == [7]
        engine.close()
        assert refusal(server.get("/health")) == (503, "engine_unavailable")
        assert server.metric("weight_version") == 7


def test_metrics_count_what_was_answered(server):
    names = ("prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count")
    before = [*map(server.metric, names)]
    for stream in (False, True):
        server.post(COMPLETIONS, {"prompt": [5, 6, 7], "n": 2, "max_tokens": 4, "ignore_eos": True, "stream": stream})
    assert [server.metric(name) - was for name, was in zip(names, before, strict=True)] == [6, 16, 1]
    assert server.metric("http_requests_total", route=COMPLETIONS, status="200") >= 2
    server.get("/v1/models/made-up"), server.get("/made-up")
    assert "made-up" not in server.get("/metrics").text


def test_health_fails_once_the_backends_process_has_died(load, reference):
    def check_alive():
        raise EngineError("its scheduler has died")

    with served(engine := load(reference)) as server:
        engine.core.backend.check_alive = check_alive
        assert refusal(response := server.get("/health")) == (503, "engine_unavailable")
        assert "scheduler has died" in response.text


def test_every_route_but_health_and_metrics_needs_a_key(engine):
    with served(engine, api_key="client", admin_key="boss") as server:
        for wrong in ("Bearer clien", "Bearer", "Basic client", "client", "Bearer \xe9".encode("latin-1")):
            assert refusal(server.post(CHAT, SHORT, headers={"Authorization": wrong})) == (401, "invalid_api_key")
        for key in ("client", "boss"):
            assert server.post(CHAT, SHORT, headers={"Authorization": f"Bearer {key}"}).status_code == 200
        paths = server.server.config.app.openapi()["paths"]
        ask = {"get": server.get, "post": server.post}
        open_to_all = {path for path in paths for method in paths[path] if ask[method](path).status_code != 401}
        admin = [path for path in paths if path.startswith("/admin/")]
        assert {server.post(path, headers={"Authorization": "Bearer client"}).status_code for path in admin} == {401}
    assert CHAT in paths
    assert open_to_all == {"/health", "/metrics"}


def test_admin_routes_do_not_exist_without_an_admin_key(server):
    assert [path for path in server.server.config.app.openapi()["paths"] if "admin" in path] == []


@pytest.mark.parametrize("settings", [{"api_key": ""}, {"admin_key": "a b"}, {"api_key": "same", "admin_key": "same"}])
def test_keys_that_would_protect_nothing_are_refused(settings):
    with pytest.raises(InvalidRequestError, match="key"):
        Settings(**settings)
