"""With `deterministic=True`, a request's ids and logprobs are the same bits however it is run."""

import random
import threading

import pytest
import torch

from infer_engines.backends.base import ScoreJob
from infer_engines.backends.native.cpu import matmuls
from infer_engines.backends.native.cpu.decoder_layer import FusedDecoderLayer
from infer_engines.backends.native.cpu.invariant import CpuOperators
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.sampling import CpuSampling
from infer_engines.backends.native.deterministic.sampling import InvariantSampling
from infer_engines.sampling.kernels import SamplingKernels
from swiftlite import AdapterRequest, InferRequest, RequestConfig, UnsupportedError
from tests.support import models, oracle, vision
from tests.support.architectures import tiny_of
from tests.support.determinism import bits_of, engine_on, one_at_a_time, scored, shuffled, workload
from tests.support.engines import assert_idle, probe, request, rollout
from tests.support.sampling import SAMPLED, VOCAB, sample_with, sampler_with

ALONE = {"max_num_seqs": 1, "graphs": False}
# Each with its longest prompt. Odd widths leave a tail after torch's vectors, and take a layer from the fused kernels.
MODELS = {
    "dense": (lambda: models.small("qwen3"), 280),  # past a split of the keys
    "odd widths": (lambda: models.small("gpt2", hidden_size=72, vocab_size=1021), 60),
    "experts": (lambda: models.small("qwen3_moe"), 60),
    "delta net": (
        lambda: tiny_of("qwen3_5", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]),
        40,
    ),
    "mamba": (lambda: tiny_of("falcon_h1", num_hidden_layers=1), 20),
}
CASES = [
    *((kind, torch.float32) for kind in ("dense", "odd widths", "experts", "mamba")),
    *((kind, torch.bfloat16) for kind in ("dense", "experts", "delta net")),
]


def differences(model, longest, seed, deterministic, trials=2):
    """The kinds of run that gave other bits than each request did alone, and the engines' statistics."""
    chance, work, options = random.Random(seed), workload(seed, longest, 10), {"deterministic": deterministic}
    options["max_model_len"] = longest + 32
    with engine_on(1, model, **ALONE, **options) as engine:
        responses = one_at_a_time(engine, work)
        cache = engine.core.backend.native.worker.cache
    block = 16 * sum(shape.bytes_per_token for shape in cache.shapes)
    state = cache.states.layout.bytes_per_sequence if cache.states else 0
    expected, found, stats = [*map(bits_of, responses)], set(), []
    for trial in range(trials):
        blocks = longest // 16 + 4 + trial * chance.randrange(100)  # the first is small enough to preempt
        sizes = {"max_batch_tokens": chance.randint(9, longest), "kv_cache_bytes": blocks * block + 12 * state}
        with engine_on(chance.randint(2, 5), model, max_num_seqs=8, overlap=bool(trial), **sizes, **options) as engine:
            if [*map(bits_of, together := shuffled(engine, work, chance))] != expected:
                found.add("batch")
            for response, (_, config) in zip(together, work, strict=True):
                if scored(engine, response, config) not in (None, bits_of(response)):
                    found.add("score")
            stats.append((engine.stats(), sum(response.usage.cached_tokens for response in together)))
    if model.dtype is torch.float32:
        oracle.assert_matches(model, responses[:1])
    return found, stats


@pytest.mark.parametrize(("kind", "dtype"), CASES, ids=str)
def test_same_bits_under_random_batches_chunks_caches_and_threads(kind, dtype, monkeypatch):
    threads, attend = set(), Kernels.attend

    def noting_threads(*arguments):
        if threading.current_thread() is not threading.main_thread():
            threads.add(torch.get_num_threads())
        return attend(*arguments)

    monkeypatch.setattr(Kernels, "attend", noting_threads)
    build, longest = MODELS[kind]
    found, stats = differences(build().to(dtype), longest, dtype.itemsize, True, trials=2 if kind == "dense" else 1)
    assert not found
    assert len(threads) > 1
    assert any(each.graph_replays for each, _ in stats)
    assert kind != "dense" or (any(each.preemptions for each, _ in stats) and any(cached for _, cached in stats))


@pytest.mark.parametrize(
    ("kind", "dtype", "expected"),
    [("odd widths", torch.float32, {"batch", "score"}), ("dense", torch.bfloat16, {"score"})],
)
def test_bits_differ_without_the_option(kind, dtype, expected):
    build, longest = MODELS[kind]
    assert differences(build().to(dtype), longest, dtype.itemsize, False, trials=1)[0] >= expected


# Keys wider than the values, experts with biases and sinks, a router that starts with ties, and angles in float64.
@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss", "afmoe", "ergo"])
def test_other_architectures(load, model_type):
    engine = load(model := tiny_of(model_type), deterministic=True, graphs=False)
    [response] = engine.infer([request(30)], config := rollout(max_tokens=3))
    assert scored(engine, response, config) == bits_of(response)
    oracle.assert_matches(model, [response])


def test_bits_and_routing_outlast_an_update_and_sleep(load):
    engine = load(model := models.small("qwen3_moe"), deterministic=True, share_weights=False)

    def answer():
        [response] = engine.infer([request(30)], rollout(max_tokens=3, return_routed_experts=True))
        return bits_of(response), response.choices[0].routed_experts.tolist()

    first = answer()
    engine.update_weights(models.small("qwen3_moe", seed=1))
    assert answer() != first
    engine.sleep()
    engine.update_weights(model)
    engine.wake_up()
    assert answer() == first
    assert not engine.mismatched_weights(model)


@pytest.mark.parametrize("lora", [{}, {"use_dora": True, "target_modules": ["embed_tokens", "q_proj", "down_proj"]}])
def test_adapters(lora):
    policy, work, chance = models.with_lora(models.small(), **lora), workload(0, 40, 4), random.Random(0)
    with engine_on(1, policy, deterministic=True, **ALONE) as engine:
        shared = one_at_a_time(engine, work)
        assert [*map(bits_of, shuffled(engine, work, chance))] == [*map(bits_of, shared)]
    oracle.assert_matches(policy, shared[:1])
    with engine_on(3, models.small(), deterministic=True, share_weights=False, max_batch_tokens=13) as engine:
        engine.update_weights(policy, adapter="policy")
        named = {"adapter_request": AdapterRequest("policy")}
        alone = one_at_a_time(engine, work, **named)
        assert [*map(bits_of, shuffled(engine, work, chance, **named))] == [*map(bits_of, alone)]
        assert scored(engine, alone[1], work[1][1], **named) == bits_of(alone[1])
    oracle.assert_matches(policy, alone[:1])


def test_dora_has_the_same_bits_on_any_number_of_threads():
    # At these sizes, the last bits of torch's own norms follow the threads.
    base = models.small(hidden_size=64, intermediate_size=37, num_hidden_layers=1, head_dim=16)
    targets = ["embed_tokens", "q_proj", "up_proj", "down_proj"]
    policy, found = models.with_lora(base, use_dora=True, r=16, target_modules=targets), []
    for threads in (1, 3):
        with engine_on(threads, policy, deterministic=True, share_weights=False, **ALONE) as engine:
            found.append([*map(bits_of, one_at_a_time(engine, workload(0, 40, 2)))])
    assert found[0] == found[1]


def test_private_copy_keeps_a_lora_apart_as_shared_weights_do(load):
    policy = models.with_lora(models.small())
    shared, copied = (load(policy, deterministic=True, share_weights=share) for share in (True, False))
    updated = load(models.small(), deterministic=True, share_weights=False)
    updated.update_weights(policy)
    first, *others = (bits_of(each.infer([request()], rollout(max_tokens=3))[0]) for each in (shared, copied, updated))
    assert others == [first, first]


def test_adapter_has_the_same_bits_with_a_slot_and_without(load):
    policy, found = models.with_lora(models.small()), []
    for name, factor in policy.named_parameters():
        if "lora_" in name:  # by column, as a QR or an SVD gives them
            factor.data = factor.data.T.contiguous().T
    for graphs in (True, False):
        engine = load(models.small(), deterministic=True, graphs=graphs)
        engine.update_weights(policy, adapter="policy")
        found += engine.infer([request()], rollout(max_tokens=3), adapter_request=AdapterRequest("policy"))
    assert bits_of(found[0]) == bits_of(found[1])


def test_score_ranks_as_the_sampler_does_where_the_temperature_makes_a_tie():
    logits = torch.full((1, VOCAB), -9.0)
    logits[0, :3] = torch.tensor([8, 1, 1 + 2**-23])
    sampler = sampler_with(InvariantSampling(CpuSampling(Kernels(torch.float32))))
    [token] = sampler.advance(logits, [sample_with({"temperature": 0.7, "top_logprobs": 2, **SAMPLED})])
    assert sampler.score(logits, ScoreJob((4, token.token_id), 1, 0.7, 2), 1).top_logprobs == [token.top_logprobs]


@pytest.mark.parametrize("kind", ["smolvlm", "qwen2_vl"])
def test_images(kind):
    model, processor = vision.tiny_vlm(kind)
    chats = [vision.chat([vision.picture(1), "What is this?"]), vision.chat(["Only text"])]
    work, options = [(InferRequest(chat), rollout(max_tokens=4)) for chat in chats], {"tokenizer": processor}
    with engine_on(1, model, deterministic=True, **ALONE, **options) as engine:
        alone = one_at_a_time(engine, work)
    with engine_on(3, model, deterministic=True, max_batch_tokens=11, **options) as engine:
        assert [*map(bits_of, shuffled(engine, work, random.Random(0)))] == [*map(bits_of, alone)]
    vision.assert_matches(model, processor, chats, alone)


def test_usual_model_stays_fused_and_nothing_is_timed(load, monkeypatch):
    monkeypatch.setattr(matmuls, "timings_of", None)
    engine = load(models.small(intermediate_size=2048, num_hidden_layers=1), deterministic=True, graphs=False)
    calls, forward = [], FusedDecoderLayer._forward
    monkeypatch.setattr(FusedDecoderLayer, "_forward", lambda *arguments: calls.append(1) or forward(*arguments))
    engine.infer([request(300)], rollout(max_tokens=3))
    assert len(calls) == 3


def rounds_by_size(method):
    def changed(self, x, *arguments):
        return method(self, x, *arguments) * (1 + 2e-7 * (x.numel() // 64 % 3))

    return changed


def test_self_test_raises_for_an_operator_that_depends_on_the_batch(load, monkeypatch):
    monkeypatch.setattr(CpuOperators, "sum_rows", rounds_by_size(CpuOperators.sum_rows))
    with pytest.raises(UnsupportedError, match="deterministic=True: the model's logits depend on the batch"):
        load(models.small("gpt2"), deterministic=True)


def test_self_test_raises_for_attention_that_only_a_long_text_shows(load, monkeypatch):
    attend = Kernels.attend

    def rounds_long_prefills(self, query, *arguments):
        return attend(self, query, *arguments) * (1 + 2e-7 * (query.shape[2] > 512))

    monkeypatch.setattr(Kernels, "attend", rounds_long_prefills)
    with pytest.raises(UnsupportedError, match="the results of attention depend on the batch"):
        load(models.small(), deterministic=True)


def test_self_test_raises_for_scores_that_are_not_the_samplers(load, monkeypatch):
    monkeypatch.setattr(
        InvariantSampling, "score", lambda *arguments: [1.000001 * each for each in SamplingKernels.score(*arguments)]
    )
    with pytest.raises(UnsupportedError, match="a score differs from the sampler's logprob"):
        load(models.small(), deterministic=True)


def test_unknown_operator_is_refused_by_name(load):
    model = models.small()
    engine = load(model, deterministic=True)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.asinh())
    with pytest.raises(UnsupportedError, match=r"aten\.asinh.*no batch-invariant form"):
        probe(engine)
    assert_idle(engine)
    with pytest.raises(UnsupportedError, match=r"cannot use deterministic=True: the model calls aten\.asinh"):
        load(model, deterministic=True)


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (models.small, {"kernels": False}, "with kernels=False"),
        (models.small, {"pack_weights": True}, "with pack_weights=True"),
        (lambda: models.small().half(), {}, "none for torch.float16"),
        (lambda: tiny_of("bloom"), {}, "cannot use deterministic, because"),
        (lambda: tiny_of("llama4_text"), {}, "self_attn attends in its own code"),
    ],
)
def test_refused_at_load(load, build, options, reason):
    with pytest.raises(UnsupportedError, match=reason):
        load(build(), deterministic=True, **options)


def test_requests_that_need_generate_are_refused(load):
    model, processor = vision.tiny_vlm("gemma3")
    engine = load(model, tokenizer=processor, deterministic=True)
    with pytest.raises(UnsupportedError, match="num_beams with deterministic=True"):
        engine.infer(["Hi"], RequestConfig(num_beams=2, max_tokens=2))
    with pytest.raises(UnsupportedError, match="a request with images cannot have deterministic=True"):
        engine.infer([InferRequest(vision.chat([vision.picture(), "What is this?"]))], rollout())
    assert_idle(engine)
