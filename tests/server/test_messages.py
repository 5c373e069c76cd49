"""The wire form of jobs and outputs, and how a client and a server of different formats meet."""

import json
import math
import random
import re
import struct
from dataclasses import dataclass, fields, replace

import pytest
from fastapi import Response
from pydantic import ValidationError

from infer_engines import __version__, requests
from infer_engines.backends.base import Scores, Token
from infer_engines.backends.remote import jobs, messages
from infer_engines.backends.remote.errors import ErrorInfo
from infer_engines.sampling.jobs import Decoding
from swiftlite import BackendUnavailableError, InvalidRequestError, RequestConfig, load_engine
from swiftlite.server.rpc.routes import Routes
from swiftlite.server.rpc.streams import encode
from tests.support.servers import refusal, served

SAMPLING = RequestConfig(
    max_tokens=9,
    min_tokens=2,
    temperature=0.7,
    top_k=5,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    presence_penalty=0.2,
    frequency_penalty=0.3,
    logit_bias={5: -100, 0: 0.5},
    n=2,
    seed=2**64 - 1,
    stop=["é", "\ud800"],
    stop_token_ids=[7],
    skip_special_tokens=False,
    logprobs=True,
    top_logprobs=3,
    logprobs_mode="sampled",
    return_sampling_mask=True,
)
INVITATION = {"group": "g", "secret": "s", "collective": "gloo", "rank": 1, "size": 2, "timeout": 1}


@dataclass(frozen=True)
class WiderDecoding(Decoding):
    novelty: float


@pytest.fixture(scope="module")
def admin(engine):
    with served(engine, admin_key="key") as server:
        yield server


def job_of(engine, config):
    return engine.core.input_processor.generation({"token_ids": [5, 6]}, config, None).job


def as_received(job):
    _, submit = jobs.Batcher(1 << 20, seeded=True).first_of([job], "session")
    [numbered] = messages.Submit.parse(json.loads(json.dumps(submit.model_dump()))).jobs
    return messages.JobSpec.parse(numbered.spec)


def outputs_line(tokens=(), scores=(), endings=()):
    return encode(messages.SessionEvent(event=messages.Outputs(tokens=tokens, scores=scores, endings=endings)))


@pytest.mark.parametrize("config", [SAMPLING, RequestConfig(num_beams=2, length_penalty=0.5, max_tokens=3)])
def test_server_makes_the_clients_job_again(engine, config):
    job = job_of(engine, config)
    again = job_of(engine, as_received(job).config)
    assert vars(again) | {"id": job.id} == vars(job)


def test_new_setting_travels_or_is_refused_by_name(engine, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class WiderConfig(RequestConfig):
        novelty: float | None = None

    job = job_of(engine, RequestConfig())
    job = replace(job, decoding=WiderDecoding(**vars(job.decoding), novelty=0.25))
    with pytest.raises(InvalidRequestError, match="no option 'novelty'"):  # which has no field in `RequestConfig`
        as_received(job)
    monkeypatch.setitem(requests._FIELD_CHECKS, "novelty", lambda name, value: value)
    monkeypatch.setattr(jobs, "RequestConfig", WiderConfig)
    with pytest.raises(InvalidRequestError, match=r"config: .*no option 'novelty'"):  # or only in the client's
        as_received(job)
    monkeypatch.setattr(messages, "RequestConfig", WiderConfig)
    assert as_received(job).config.novelty == 0.25


def test_every_field_of_a_token_travels_and_an_unknown_one_is_refused():
    sent = json.loads(outputs_line([Token(1, 2, 3, -0.5, [(3, -0.5)], "stop", 4, 5)]))
    [token] = sent["event"]["tokens"]
    assert [*token] == [field.name for field in fields(Token)]
    token["novelty"] = 1
    with pytest.raises(ValidationError, match="novelty"):
        messages.SessionEvent.model_validate_json(json.dumps(sent))


def test_logprobs_arrive_bit_for_bit():
    drawn = struct.unpack("2000d", random.Random(0).randbytes(16_000))
    logprobs = [-math.inf, -0.0, -5e-324, math.nan, *(-abs(value) for value in drawn if not math.isnan(value))]
    tokens = [Token(1, 0, 3, logprob, [(4, logprob)], None) for logprob in logprobs]
    scores = [Scores(2, logprobs)]
    received = messages.SessionEvent.model_validate_json(outputs_line(tokens, scores)).event
    assert repr((received.tokens, received.scores)) == repr((tokens, scores))


def test_error_keeps_its_kind_whatever_its_text():
    ending = messages.Ending(job_id=1, outcome=ErrorInfo.of(InvalidRequestError("no \ud800")))
    [received] = messages.SessionEvent.model_validate_json(outputs_line(endings=[ending])).event.endings
    assert repr(received.output().error) == repr(InvalidRequestError(r"no \ud800"))


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/admin/sleep", {"level": "2"}, "level: .*integer"),
        ("/admin/sleep", {"level": True}, "level: .*integer"),
        ("/admin/abort", {"everything" * 1000: 1}, "no field 'everything.{,30}$"),
        ("/admin/update", {"timeout": 0}, "timeout: .*greater than 0"),
        ("/admin/update", {"version": -1}, "version: "),
        ("/admin/attach", {"update": "u", "offer": {"slot_bytes": 2**40}}, "offer: slot_bytes"),
        ("/admin/attach", {"update": "u", "offer": {"slot_bytes": 4096, "memory": {"pid": "../1"}}}, r"memory\.pid: "),
        ("/admin/join", {"invitation": INVITATION | {"collective": "mpi"}}, "collective: .*gloo"),
        ("/admin/join", {"invitation": INVITATION | {"size": 10**9}}, "rank 1 of 2"),
        ("/admin/exchange", {"group": "g", "entries": {"address": "a"}}, r"entries\.address: "),
        ("/admin/update", {"adapter": "a", "partial": True}, "sent whole"),
        ("/admin/check_update", {"names": [""]}, r"names\.0: "),
        ("/engine/cancel", {"session": "s", "jobs": [{"job_id": 1.0}]}, r"jobs\.0\.job_id: "),
        ("/engine/submit", {"session": "s"}, "jobs: .*required"),
    ],
)
def test_malformed_request_is_refused_by_its_field(admin, route, body, cause):
    response = admin.post(route, body, headers={"Authorization": "Bearer key"})
    assert refusal(response) == (400, "invalid_value")
    assert re.search(cause, response.json()["error"]["message"])


def test_many_faults_cost_one_error_and_a_list_has_a_limit():
    for body in ({"names": [0] * 1000}, {"names": ["a"] * (2**20 + 1)}, dict.fromkeys(map(str, range(1000)))):
        with pytest.raises(ValidationError) as raised:
            messages.CheckUpdate.model_validate(body)
        assert raised.value.error_count() == 1


@pytest.mark.parametrize(
    ("greeting", "side", "server_has"),
    [
        ({"format": 1, "instance": "0", "backend": "native", "model": {}}, "server", "0.1.0 with format 1"),
        ({"format": 99, "version": "7.0", "instance": "0", "new": []}, "client", "7.0 with format 99"),
    ],
)
def test_client_says_which_side_to_upgrade(engine, monkeypatch, greeting, side, server_has):
    async def greet(self):
        return Response(json.dumps(greeting) + "\n")

    monkeypatch.setattr(Routes, "_greet", greet)
    with served(engine) as server, pytest.raises(BackendUnavailableError) as raised:
        load_engine(server.url, "remote")
    assert str(raised.value) == (
        f"upgrade swiftlite on the {side}, whose messages are older: "
        f"the client has {__version__} with format {messages.FORMAT}, and the server {server_has}"
    )


def test_server_tells_a_client_of_format_1_to_upgrade(server):
    """That client names no format, and raises an error of this code with the server's own words."""
    response = server.post("/engine/describe", {})
    assert refusal(response) == (409, "backend_unavailable")
    assert response.json()["error"]["message"].startswith("upgrade swiftlite on the client")
