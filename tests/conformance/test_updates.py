"""After an update the weights are wholly new. After a failed one they are wholly old, or the engine refuses to run."""

import asyncio

import pytest
import torch

from swiftlite import Capability, WeightSyncError, check_parity
from tests.conformance.targets import engine_only
from tests.support import models, oracle
from tests.support.engines import ENDLESS, PATIENCE, assert_idle, probe, request, rollout, score_or_probe

KEYS = "model.layers.0.self_attn.k_proj.weight"
HEAD = "lm_head.weight"

SOURCES = {
    "module": lambda model: model,
    "state_dict": lambda model: model.state_dict(),
    "iterator": lambda model: iter(model.named_parameters()),
    "float64": lambda model: {name: tensor.double() for name, tensor in model.state_dict().items()},
}
MISFITS = {
    "unknown": lambda weights: weights | {"model.extra.weight": torch.ones(1)},
    "missing": lambda weights: {name: tensor for name, tensor in weights.items() if name != HEAD},
    "shape": lambda weights: weights | {HEAD: weights[HEAD].T},
}
UNUSABLE = {
    "gather": lambda weights: weights | {HEAD: torch.empty(0)},
    "NaN": lambda weights: weights | {HEAD: weights[HEAD].index_fill(0, torch.tensor(7), torch.nan)},
    "dtype": lambda weights: weights | {HEAD: weights[HEAD].to(torch.int8)},
    "meta": lambda weights: weights | {HEAD: weights[HEAD].to("meta")},
    "twice": lambda weights: weights | {f"module.{HEAD}": weights[HEAD]},
}


@pytest.fixture(scope="module")
def trained():
    return models.tiny(seed=1)


@pytest.mark.parametrize("source", SOURCES)
def test_two_updates_in_a_row(engine, reference, trained, source):
    oracle.assert_differs(trained, probe(engine))
    for version, model in enumerate([trained, reference], 1):
        report = engine.update_weights(SOURCES[source](model))
        assert (report.version, report.tensors, report.missing) == (version, len(model.state_dict()), ())
        assert report.bytes == sum(parameter.nbytes for parameter in model.parameters())
        responses = probe(engine)
        oracle.assert_matches(model, responses)
        assert engine.weight_version == version
        assert responses[0].choices[0].weight_versions == [version] * 4


def test_engine_keeps_no_link_to_the_source(engine, trained):
    weights = {name: tensor.clone() for name, tensor in trained.state_dict().items()}
    engine.update_weights(weights)
    for tensor in weights.values():
        tensor.zero_()
    oracle.assert_matches(trained, probe(engine))


def test_cached_prefix_dies_with_the_weights_that_made_it(engine, trained):
    engine.infer([request(200)], rollout())
    report = engine.update_weights({KEYS: trained.state_dict()[KEYS]}, partial=True, version=41)
    assert (report.version, report.tensors, len(report.missing)) == (41, 1, len(trained.state_dict()) - 1)

    expected = models.tiny()
    expected.load_state_dict({KEYS: trained.state_dict()[KEYS]}, strict=False)
    [response] = engine.infer([request(200)], rollout())
    oracle.assert_matches(expected, [response])
    assert response.usage.cached_tokens == 0


@pytest.mark.engine_only
@pytest.mark.parametrize("wrapper", ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"])
def test_wrappers_in_names_are_seen_through(engine, trained, wrapper):
    weights = trained.state_dict().items()
    engine.update_weights({f"module.{wrapper}.{name}".replace(".mlp", f".{wrapper}.mlp"): t for name, t in weights})
    oracle.assert_matches(trained, probe(engine))


def test_lora_is_merged_in_and_the_trainer_is_untouched(engine, reference):
    policy = models.with_lora(models.tiny())
    before = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    engine.update_weights(policy)
    responses = probe(engine)
    oracle.assert_matches(policy, responses)
    oracle.assert_differs(reference, responses)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)

    with pytest.raises(WeightSyncError, match="pass the PEFT model itself"):
        engine.update_weights(policy.state_dict())


@pytest.mark.parametrize("fault", [*MISFITS, *engine_only(*UNUSABLE)])
def test_faulty_dict_is_named_and_changes_nothing(engine, reference, trained, fault):
    with pytest.raises(WeightSyncError, match=rf"{fault}.*(lm_head|extra)\.weight"):
        engine.update_weights((MISFITS | UNUSABLE)[fault](trained.state_dict()))
    assert engine.weight_version == 0
    oracle.assert_matches(reference, probe(engine))


@pytest.mark.parametrize("source", [{}, iter(()), None, 3, [torch.ones(2)], {HEAD: 1.0}])
def test_source_without_weights_changes_nothing(engine, reference, source):
    with pytest.raises(WeightSyncError):
        engine.update_weights(source, partial=True)
    oracle.assert_matches(reference, probe(engine))


@pytest.mark.parametrize("failure", ["bad tensor", "exception", "interrupt"])
def test_after_a_half_done_update_only_a_complete_one_will_do(engine, trained, failure):
    def failing():
        yield from trained.model.named_parameters(prefix="model")
        if failure == "bad tensor":
            yield HEAD, torch.empty(0)
        else:
            raise OSError("the link is down") if failure == "exception" else KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt if failure == "interrupt" else WeightSyncError):
        engine.update_weights(failing())
    with pytest.raises(WeightSyncError, match="complete"):
        probe(engine)
    engine.update_weights({KEYS: trained.state_dict()[KEYS]}, partial=True)
    with pytest.raises(WeightSyncError, match="complete"):
        score_or_probe(engine)
    engine.update_weights(trained)
    oracle.assert_matches(trained, probe(engine))


@pytest.mark.needs(Capability.STREAMING)
def test_in_flight_wait_lets_requests_finish_on_the_old_weights(engine, trained):
    stream = engine.stream(request(), rollout(max_tokens=60))
    assert asyncio.run(engine.update_weights_async(trained)).version == 1
    assert [version for chunk in stream for version in chunk.choices[0].weight_versions] == [0] * 60


@pytest.mark.needs(Capability.STREAMING, Capability.ABORT)
def test_in_flight_abort_ends_them(engine, trained):
    stream = engine.stream(request(), ENDLESS)
    engine.update_weights(trained, in_flight="abort")
    assert_idle(engine)
    assert list(stream)[-1].choices[0].finish_reason == "abort"


@pytest.mark.needs(Capability.STREAMING)
def test_in_flight_keep_records_the_version_of_each_token(engine, trained):
    with_old = engine.stream(request(50), ENDLESS)
    versions = next(with_old).choices[0].weight_versions
    engine.update_weights(trained, in_flight="keep")
    while versions[-1] == 0:
        versions += next(with_old).choices[0].weight_versions
    assert versions[0] == 0
    assert versions[-1] == 1

    later = engine.stream(request(50), rollout(max_tokens=1))  # must not reuse the keys that the first one kept
    with_old.close()
    [[choice]] = [chunk.choices for chunk in later]
    expected = oracle.logprobs(trained, request(50).token_ids, choice.token_ids).tolist()
    assert choice.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)


def test_request_that_arrives_during_an_update_gets_the_new_weights(engine, trained, threads):
    calls = []

    def weights():
        for pair in trained.state_dict().items():
            yield pair
            calls.append(threads.submit(probe, engine))

    engine.update_weights(weights())
    oracle.assert_matches(trained, [response for call in calls for response in call.result(PATIENCE)])


@pytest.mark.needs(Capability.STREAMING, Capability.ABORT)
def test_aborted_rollout_continues_from_its_ids(engine, target, reference):
    stream = engine.stream(request(), ENDLESS)
    chunks = [next(stream) for _ in range(3)]
    engine.update_weights(reference, in_flight="abort")
    begun = [token_id for chunk in [*chunks, *stream] for token_id in chunk.choices[0].token_ids]

    [rest] = engine.infer([{"token_ids": [*request().token_ids, *begun]}], rollout(max_tokens=5))
    [unbroken] = engine.infer([request()], rollout(max_tokens=len(begun) + 5))
    oracle.assert_matches(reference, [rest])
    if target.shares_our_sampler:
        assert begun + rest.choices[0].token_ids == unbroken.choices[0].token_ids
    assert rest.choices[0].weight_versions == [1] * 5


def test_checkpoint_folder(engine, trained, tmp_path):
    trained.save_pretrained(tmp_path, max_shard_size="500KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 1
    assert engine.update_weights(tmp_path).missing == ()
    oracle.assert_matches(trained, probe(engine))


@pytest.mark.needs(Capability.WEIGHT_READ_BACK)
def test_parity_names_the_tensor_that_was_not_sent(engine, trained):
    engine.update_weights({name: t for name, t in trained.state_dict().items() if name != KEYS}, partial=True)
    stale = check_parity(engine, trained)
    assert (stale.weights_match, stale.mismatched) == (False, (KEYS,))
    assert stale.max_gap > stale.mean_gap > 100 * oracle.TOLERANCE

    engine.update_weights(trained)
    fresh = check_parity(engine, trained)
    assert (fresh.weights_match, fresh.mismatched) == (True, ())
    assert fresh.max_gap < oracle.TOLERANCE
