"""`return_routed_experts` on the native engine, against a plain forward pass."""

import copy
import dataclasses
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from infer_engines.backends.native.routing import RoutingRecorder
from infer_engines.backends.native.vision import encoder
from swiftlite import AdapterRequest, Capability, InferRequest, UnsupportedError, load_engine, rollout
from tests.routing.test_architectures import KINDS
from tests.support import engines, graphs, models, vision
from tests.support.architectures import tiny_of
from tests.support.engines import request
from tests.support.routing import assert_recorded, assert_same_experts, change_routers_, own_experts
from tests.support.servers import COMPLETIONS, served

PLAIN = engines.rollout(max_tokens=5)
CONFIG = replace(PLAIN, return_routed_experts=True)


@pytest.fixture(scope="module")
def model():
    return models.tiny("qwen3_moe", num_experts=12, num_experts_per_tok=3, moe_intermediate_size=24)


@pytest.fixture(scope="module")
def engine(model):
    with load_engine(model, tokenizer=models.smol_tokenizer(), device="cpu", share_weights=False) as engine:
        yield engine


def continued(response, index=0):
    return InferRequest(token_ids=[*response.prompt_token_ids, *response.choices[index].token_ids, 7, 8])


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "gpt_oss", "llama4_text", "deepseek_v3", "deepseek_v4"])
def test_record_covers_chunks_forks_and_cache_hits(load, kind):
    model = tiny_of(kind, **KINDS[kind])
    engine = load(model, max_batch_tokens=24, share_weights=False)
    first = engine.infer([request(40), request(7, seed=1)], replace(CONFIG, n=3, max_tokens=12))
    later = engine.infer([continued(first[0], index) for index in range(3)], CONFIG)
    assert all(response.usage.cached_tokens >= 48 for response in later)
    assert_recorded(model, first + later)


def test_experts_that_a_layer_renumbers_are_recorded_as_its_router_chose_them(load):
    """LongCat's last few experts only pass their input on, and its experts module is not told which."""
    sizes = {"head_dim": 16, "num_layers": 2, "ffn_hidden_size": 32, "expert_ffn_hidden_size": 32}
    model = tiny_of("longcat_flash", moe_topk=2, zero_expert_num=4, **sizes)
    batch = rollout.generate(load(model), [request()], CONFIG)
    assert batch.routed_experts.max() > model.config.n_routed_experts
    input_ids = torch.cat([batch.prompt_ids, batch.completion_ids], 1)
    expected = model(input_ids).logits
    with rollout.replay_routing(model, batch):
        torch.testing.assert_close(model(input_ids).logits, expected)


def test_requests_that_do_not_ask_get_nothing_and_lend_no_blocks(model, engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RoutingRecorder, "routing_of", None)
        engine.infer([request(40, seed=2)], PLAIN)
    responses = engine.infer([request(40, seed=2)] * 3, [PLAIN, CONFIG, PLAIN])
    assert [response.choices[0].routed_experts is None for response in responses] == [True, False, True]
    assert [response.usage.cached_tokens for response in responses[:2]] == [32, 0]
    assert_recorded(model, responses[1:2])


def test_graphs_and_adapters(load, model, monkeypatch):
    captured = graphs.watch(monkeypatch)
    engine = load(model, graphs=True, share_weights=False)
    adapted = models.with_lora(copy.deepcopy(model), target_modules=["q_proj", "v_proj"])
    engine.update_weights(adapted, adapter="a")
    for source, adapter in [(model, None), (adapted, AdapterRequest("a"))]:
        engine.infer([request()], replace(PLAIN, n=3), adapter_request=adapter)
        count, replays = len(captured), sum(graph.replays for graph in captured)
        assert_recorded(source, engine.infer([request()], replace(CONFIG, n=3), adapter_request=adapter))
        assert (len(captured), sum(graph.replays for graph in captured)) == (count, replays + 4)


def test_preemption_and_sleep(load, model):
    engine = load(model, kv_cache_bytes=8 * 16 * 1024, max_model_len=64)
    for _ in range(2):
        responses = engine.infer([request(14, seed) for seed in range(2)], replace(CONFIG, n=2, max_tokens=40))
        assert_recorded(model, responses)
        engine.sleep()
        engine.wake_up()
    assert engine.stats().preemptions


def test_each_token_keeps_the_experts_that_sampled_it_when_it_is_recomputed(load, model):
    engine = load(model, share_weights=False)
    change_routers_(changed := copy.deepcopy(model))
    backend = engine.core.backend.native
    step, tokens = backend.step, []

    def step_then_change():
        outputs = step()
        tokens.extend(outputs)
        if len(tokens) == 3:
            change_routers_(backend._model.view())
            backend.refresh()
            backend.scheduler.resize(backend.scheduler.allocator.num_blocks)
        return outputs

    backend.step = step_then_change
    [response] = engine.infer([request(20)], replace(CONFIG, max_tokens=6))
    [choice] = response.choices
    token_ids = [*response.prompt_token_ids, *choice.token_ids[:-1]]
    assert engine.stats().preemptions == 1
    assert_same_experts(choice.routed_experts[:22], own_experts(model, token_ids)[:22])
    assert_same_experts(choice.routed_experts[22:], own_experts(changed, token_ids)[22:])


def test_record_reads_as_lists_or_as_an_array_and_streams_in_parts(engine):
    [response] = engine.infer([request(9)], CONFIG)
    record = response.choices[0].routed_experts
    lists = json.loads(json.dumps(dataclasses.asdict(response)))["choices"][0]["routed_experts"]
    assert np.shape(lists) == (13, 2, 3)
    assert lists == record == [*record] == np.asarray(record).tolist() == torch.tensor(record).tolist()
    assert record != lists[:-1]
    parts = [chunk.choices[0].routed_experts for chunk in engine.stream(request(9), CONFIG)]
    assert [*map(len, parts)] == [9, 1, 1, 1, 1]
    assert [token for part in parts for token in part] == lists


def test_episode_has_the_experts_of_the_environments_tokens_too(model, engine):
    class Env:
        def step(self, messages):
            return "Go on."

    config = replace(CONFIG, n=2, stop_token_ids=[9], logit_bias={9: 100}, min_tokens=2)
    batch = rollout.run_episodes(engine, ["Hi"], Env, config, max_turns=3)
    assert batch.completion_mask.sum(1).tolist() == [9, 9]
    for token_ids, experts in zip(
        torch.cat([batch.prompt_ids, batch.completion_ids], 1), batch.routed_experts, strict=True
    ):
        assert_same_experts(experts[:-1], own_experts(model, token_ids[:-1]))


def test_server_gives_it_to_its_own_client_and_to_openais(model, engine):
    with served(engine) as server, load_engine(server.url, "remote") as client:
        responses = client.infer([request(20)], replace(CONFIG, n=2))
        body = {"prompt": responses[0].prompt_token_ids, "max_tokens": 3, "return_token_ids": True}
        assert "routed_experts" not in server.post(COMPLETIONS, body).json()["choices"][0]
        [choice] = server.post(COMPLETIONS, body | {"return_routed_experts": True}).json()["choices"]
    assert_recorded(model, responses)
    assert_same_experts(choice["routed_experts"], own_experts(model, body["prompt"] + choice["token_ids"][:-1]))


def test_what_cannot_be_recorded_is_refused(load, model, engine):
    with pytest.raises(UnsupportedError, match="beam search"):
        engine.infer([request()], replace(CONFIG, num_beams=2, top_k=None, top_p=None, min_p=None))
    for other, words in [(load(models.small()), "no MoE layer"), (load(model, "transformers"), "only the native")]:
        assert Capability.ROUTED_EXPERTS not in other.capabilities
        with pytest.raises(UnsupportedError, match=f"return_routed_experts.*{words}"):
            other.infer([request()], CONFIG)


def test_images_that_would_go_to_generate_are_refused(load, monkeypatch):
    monkeypatch.setattr(encoder, "_embed", mock.Mock(side_effect=encoder.UnsupportedImagesError("is unusual")))
    model, processor = vision.tiny_vlm("llava_moe")
    with pytest.raises(UnsupportedError, match=r"is unusual.*return_routed_experts"):
        load(model, tokenizer=processor).infer([InferRequest("<image>", [vision.picture()])], CONFIG)
