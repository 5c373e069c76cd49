"""What `swift deploy` makes of its flags. It runs in this process, up to the moment at which it would serve."""

import copy
import shutil

import pytest

from swiftlite import InvalidRequestError, RequestConfig
from swiftlite.cli import deploy
from swiftlite.server.running import Server
from tests.support import models, oracle
from tests.support.engines import request, rollout


@pytest.fixture
def run(checkpoint, monkeypatch):
    def run(*flags, look=lambda service: service):
        seen = []
        monkeypatch.setattr(Server, "run", lambda server, sockets: seen.append(look(server._service)))
        deploy.run([*map(str, ["--model", checkpoint, "--port", 0, "--torch_dtype", "float32", *flags])])
        return seen[0]

    return run


def test_limits_keys_and_defaults(run, monkeypatch):
    monkeypatch.setenv("SWIFTLITE_API_KEY", "overruled")
    monkeypatch.setenv("SWIFTLITE_ADMIN_KEY", "boss")
    limits = ["--max_requests", 3, "--max_body_bytes", 99, "--allowed_media_domains", "127.0.0.1:9"]
    service = run("--api_key", "client", *limits, "--max_new_tokens", 7, "--top_k", 5, "--system", "Be brief.")
    settings = service.settings
    assert (settings.api_key, settings.admin_key) == ("client", "boss")
    assert (settings.max_requests, settings.max_body_bytes, settings.images.hosts) == (3, 99, ("127.0.0.1:9",))
    assert service.defaults == RequestConfig(max_tokens=7, top_k=5)
    assert service.models.base.prompting.system == "Be brief."


def test_merged_adapter_is_the_only_model(run, adapter):
    def look(service):
        return [*service.models.all()], service.engine.infer([request()], rollout())

    names, responses = run("--adapters", f"tuned={adapter}", "--merge_lora", "true", look=look)
    assert names == ["tuned"]
    oracle.assert_matches(models.with_lora(models.tiny()), responses)


def test_adapter_that_cannot_run_beside_its_base_is_the_only_model(run, adapter, tmp_path):
    def look(service):
        return [*service.models.all()], service.engine.infer([request()], rollout())

    (policy := models.with_lora(models.tiny(), layer_replication=[[0, 2], [1, 2]])).save_pretrained(tmp_path)
    names, responses = run("--adapters", f"deeper={tmp_path}", look=look)
    assert names == ["deeper"]
    oracle.assert_matches(policy, responses)
    with pytest.raises(InvalidRequestError, match="its own server"):
        run("--adapters", adapter, tmp_path)


def test_adapters_bring_one_tokenizer_or_are_refused(run, adapter, tmp_path):
    tokenizer = copy.deepcopy(models.smol_tokenizer())
    tokenizer.chat_template = "{{ messages[0].content }}:"
    tokenizer.save_pretrained(own := shutil.copytree(adapter, tmp_path / "own"))
    assert run("--adapters", own).engine.tokenizer.chat_template == tokenizer.chat_template
    with pytest.raises(InvalidRequestError, match="differ in tokenizer"):
        run("--adapters", own, adapter)


def test_names_must_differ(run, adapter):
    with pytest.raises(InvalidRequestError, match="two models would be called 'same'"):
        run("--adapters", f"same={adapter}", "--served_model_name", "same")
