"""`rollout.replay_routing` on a batch from an engine, after the trainer's routers have changed."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.overrides import _get_current_function_mode
from torch.utils.checkpoint import checkpoint

from swiftlite import InferRequest, InvalidRequestError, UnsupportedError, load_engine, rollout
from tests.support import engines, models, oracle, vision
from tests.support.routing import assert_same_experts, change_routers_, own_experts, routers_of, used_by, watched

PROMPTS = [engines.request(length, seed=length) for length in (5, 19)]
CONFIG = engines.rollout(n=2, max_tokens=6, stop_token_ids=range(200), return_routed_experts=True)


@pytest.fixture(scope="module")
def sampler():
    return models.small("qwen3_moe")


@pytest.fixture(scope="module")
def batch(sampler):
    with load_engine(sampler, tokenizer=models.smol_tokenizer(), device="cpu") as engine:
        batch = rollout.generate(engine, PROMPTS, CONFIG)
    assert not batch.completion_mask.all()
    return batch


@pytest.fixture
def model(sampler):
    change_routers_(changed := copy.deepcopy(sampler).train())
    return changed


def inputs_of(batch, rows=slice(None)):
    mask = batch.attention_mask[rows]
    input_ids = torch.cat([batch.prompt_ids, batch.completion_ids], dim=1)[rows]
    return {"input_ids": input_ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


def loss_of(model, batch, rows=slice(None)):
    logits = model(**inputs_of(batch, rows), use_cache=False).logits[:, batch.prompt_ids.shape[1] - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(2, batch.completion_ids[rows, :, None])[..., 0]
    return (logprobs * batch.completion_mask[rows]).sum()


def gradients_of(model):
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def uses(model, recorded, **inputs):
    with watched(model) as calls:
        model(**inputs)
    return bool(((used_by(calls).view(recorded.shape) == recorded) | (recorded == -1)).all())


def assert_untouched(model):
    assert _get_current_function_mode() is None
    hooks = [
        hook for each in model.modules() for hook in (*each._forward_pre_hooks.values(), *each._forward_hooks.values())
    ]
    assert [hook for hook in hooks if hook.__module__.startswith("infer_engines")] == []


def test_batch_has_the_experts_of_every_token_but_each_rows_last(sampler, batch):
    inputs = inputs_of(batch)
    assert (batch.routed_experts.shape, batch.routed_experts.dtype) == ((*inputs["input_ids"].shape, 2, 2), torch.int16)
    for token_ids, mask, experts in zip(inputs["input_ids"], batch.attention_mask, batch.routed_experts, strict=True):
        ran = mask.nonzero()[:-1, 0]
        assert_same_experts(experts[ran], own_experts(sampler, token_ids[ran]))
        assert (experts >= 0).sum() == experts[ran].numel()
    assert batch.to("meta").routed_experts.is_meta


def test_unchanged_model_gives_the_engines_logprobs(sampler, batch):
    with rollout.replay_routing(sampler, batch):
        assert loss_of(sampler, batch).item() == pytest.approx(batch.logprobs.sum().item(), abs=oracle.TOLERANCE)


@pytest.mark.parametrize(
    "lora", [None, {"target_modules": ["q_proj"], "target_parameters": ["gate.weight", "down_proj"]}]
)
def test_changed_router_uses_the_recorded_experts_and_gets_a_gradient(model, batch, lora):
    model = models.with_lora(model, **lora) if lora else model
    with rollout.replay_routing(model, batch):
        assert uses(model, batch.routed_experts, **inputs_of(batch))
        loss_of(model, batch).backward()
    trained = [w for name, w in model.named_parameters() if ".gate.lora" in name] if lora else routers_of(model)
    assert trained
    assert all(weight.grad.abs().max() > 1e-3 for weight in trained)
    assert not uses(model, batch.routed_experts, **inputs_of(batch))
    assert_untouched(model)


def test_rows_are_found_in_any_order_and_with_any_padding(model, batch):
    inputs, recorded = inputs_of(batch), batch.routed_experts
    real = batch.attention_mask.bool()
    with rollout.replay_routing(model, batch):
        assert uses(model, recorded[[3, 0]], **inputs_of(batch, [3, 0]))
        assert uses(model, recorded[:, :-2], **{name: each[:, :-2] for name, each in inputs.items()})
        for descending in (False, True):  # all padding on the left, then on the right
            order = torch.arange(4)[:, None], batch.attention_mask.argsort(dim=1, descending=descending, stable=True)
            assert uses(model, recorded[order], **{name: each[order] for name, each in inputs.items()})
        packed = {name: inputs[name][real][None] for name in ("input_ids", "position_ids")}
        assert uses(model, recorded[real][None], **packed)


def test_equal_samples_each_keep_their_own_record(model, batch):
    twice = {name: getattr(batch, name)[[0, 0]] for name in ("prompt_ids", "completion_ids", "attention_mask")}
    recorded = torch.stack([batch.routed_experts[0], batch.routed_experts[0].flip(1)])
    batch = replace(batch, **twice, routed_experts=recorded)
    with rollout.replay_routing(model, batch):
        for rows in ([0, 1], [0], [1], [0, 1]):
            assert uses(model, recorded[rows], **inputs_of(batch, rows))


def test_decoder_that_gets_only_embeddings_is_replayed_with_the_images_tokens(load):
    model, processor = vision.tiny_vlm("llava_moe")
    prompts = [InferRequest("<image>What is this?", [vision.picture()]), "Only text"]
    batch = rollout.generate(load(model, tokenizer=processor), prompts, replace(CONFIG, stop_token_ids=()))
    inputs = inputs_of(batch) | batch.model_inputs
    assert (batch.routed_experts[:, :-1, 0, 0] >= 0).equal(batch.attention_mask[:, :-1].bool())
    assert uses(model, batch.routed_experts, **inputs)
    change_routers_(model)
    assert not uses(model, batch.routed_experts, **inputs)
    with rollout.replay_routing(model, batch):
        assert uses(model, batch.routed_experts, **inputs)


def by_transformers(model, reentrant):
    model.activation_checkpointing_enable({"use_reentrant": reentrant})


def by_torch(model):
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith(("Router", "Experts")))


def nested(model):
    by_transformers(model, reentrant=True)
    for layer in model.model.layers:
        layer.mlp.forward = partial(checkpoint, layer.mlp.forward, use_reentrant=False)


@pytest.mark.parametrize(
    "checkpoint_",
    [partial(by_transformers, reentrant=True), partial(by_transformers, reentrant=False), by_torch, nested],
    ids=["reentrant", "not reentrant", "torch's wrapper", "nested"],
)
@pytest.mark.parametrize("is_inside", [True, False], ids=["backward inside", "backward after"])
def test_activation_checkpointing_gives_the_same_gradients(model, batch, checkpoint_, is_inside):
    def gradients(model):
        free = loss_of(model, batch, [0, 1])
        with rollout.replay_routing(model, batch):
            loss = free + 2 * loss_of(model, batch, [0, 1]) + loss_of(model, batch, [2, 3])
            if is_inside:
                loss.backward()
        if not is_inside:
            loss.backward()
        assert_untouched(model)
        return gradients_of(model)

    checkpoint_(checkpointed := copy.deepcopy(model))
    torch.testing.assert_close(gradients(checkpointed), gradients(model))


def test_pass_that_fails_leaves_nothing_behind(model, batch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    by_transformers(model, reentrant=True)
    router = model.model.layers[0].mlp.gate
    with rollout.replay_routing(model, batch):
        loss = loss_of(model, batch)
        with router.register_forward_hook(fail):
            for run in (loss.backward, partial(loss_of, model, batch)):
                with pytest.raises(torch.OutOfMemoryError):
                    run()
        assert uses(model, batch.routed_experts, **inputs_of(batch))
    assert_untouched(model)


@pytest.mark.parametrize("share", [True, False])
def test_engine_works_inside_the_context_and_routes_freely(load, model, batch, share):
    engine = load(model, share_weights=share)
    with rollout.replay_routing(model, batch):
        engine.update_weights(model)
        responses = engines.probe(engine)
    oracle.assert_matches(model, responses)


def test_what_does_not_fit_is_refused(model, batch):
    inputs, recorded = inputs_of(batch), batch.routed_experts
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    for experts, given, words in [
        (None, inputs, "return_routed_experts=True"),
        (recorded[:, 1:], inputs, "must have that shape"),
        (recorded[:, :, :1], inputs, "2 MoE layers, and the record has 1"),
        (recorded[..., :1], inputs, "chooses 2 of 12, and the record has 1"),
        (recorded.clamp(min=12), inputs, "at least 13"),
        (recorded, inputs | {"input_ids": inputs["input_ids"] + 1}, "no record of row 0"),
        (recorded, {"input_ids": inputs["input_ids"]}, "attention_mask"),
        (recorded, {"inputs_embeds": embeddings}, "input_ids"),
    ]:
        changed = replace(batch, routed_experts=experts)
        with pytest.raises(InvalidRequestError, match=words), rollout.replay_routing(model, changed):
            model(**given)
    with rollout.replay_routing(model, batch), pytest.raises(InvalidRequestError, match="already replaying"):
        rollout.replay_routing(model, batch).__enter__()
    with pytest.raises(InvalidRequestError, match="RolloutBatch"):
        rollout.replay_routing(model, inputs)
    with pytest.raises(UnsupportedError, match=r"LlamaForCausalLM.*no MoE layer"):
        rollout.replay_routing(models.small(), batch)
    with pytest.raises(UnsupportedError, match=r"torch\.compile"):
        rollout.replay_routing(torch.compile(model), batch)
    assert_untouched(model)
