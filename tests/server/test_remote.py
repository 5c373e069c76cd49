"""One round of training through the remote backend. The slow suites under tests/backends/remote have the rest."""

import contextlib

import pytest

from swiftlite import UnsupportedError, WeightSyncError, check_parity, load_engine
from tests.backends.remote.conftest import word_tokenizer
from tests.support import models, oracle
from tests.support.engines import assert_idle, ids_of, probe, request, rollout
from tests.support.servers import COMPLETIONS, served


def test_generates_and_takes_weights(load):
    local, trained = load(models.small(), tokenizer=word_tokenizer(), share_weights=False), models.small(seed=1)
    with served(local, admin_key="key") as server, load_engine(server.url, "remote", admin_key="key") as engine:
        assert ids_of(probe(engine)) == ids_of(probe(local))
        assert engine.update_weights(trained).version == local.weight_version == 1
        oracle.assert_matches(trained, probe(engine))
        assert check_parity(engine, trained).weights_match
        assert_idle(engine)


def test_default_adapter_is_what_every_client_gets(load):
    policy = models.with_lora(models.tiny(seed=1).bfloat16().float())
    with served(load(models.tiny(), share_weights=False), admin_key="key") as server:
        engine = load(server.url, "remote", admin_key="key")
        whole, alone = (engine.update_weights(policy, merge_lora=False).bytes for _ in range(2))
        assert whole == sum(parameter.nbytes for parameter in policy.parameters())
        assert alone == sum(parameter.nbytes for parameter in policy.parameters() if parameter.requires_grad)
        oracle.assert_matches(policy, engine.infer([request(600)], rollout()))

        assert [model["id"] for model in server.get("/v1/models").json()["data"]] == ["tiny", "base", "policy"]
        ids = models.random_ids(20)
        for name in (None, "tiny", "policy", "base"):
            body = {"model": name, "prompt": ids, "max_tokens": 2, "logprobs": 0, "return_token_ids": True}
            [choice] = server.post(COMPLETIONS, body).json()["choices"]
            with policy.disable_adapter() if name == "base" else contextlib.nullcontext():
                expected = oracle.logprobs(policy, ids, choice["token_ids"]).tolist()
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=oracle.TOLERANCE)


def test_update_is_refused_if_another_replaces_the_base_that_it_leaves_out(load, monkeypatch):
    policy, other = models.with_lora(models.tiny()), models.tiny(seed=1)
    with served(local := load(models.tiny(), share_weights=False), admin_key="key") as server:
        engine = load(server.url, "remote", admin_key="key")
        engine.update_weights(policy, merge_lora=False)
        ask = engine.core.base_fingerprints
        monkeypatch.setattr(engine.core, "base_fingerprints", lambda: [ask(), local.update_weights(other)][0])
        with pytest.raises(WeightSyncError, match="send it again"):
            engine.update_weights(policy, merge_lora=False)
        oracle.assert_matches(other, probe(engine))


def test_client_merges_if_the_server_was_told_to(load):
    with served(load(models.tiny(), dtype="bfloat16", merge_lora=True), admin_key="key") as server:
        engine = load(server.url, "remote", admin_key="key", dtype="auto")
        engine.update_weights(models.with_lora(models.tiny()))
        with pytest.raises(UnsupportedError, match="merged in"):
            probe(engine, "base")
