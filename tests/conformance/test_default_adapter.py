"""A PEFT model's LoRA is kept apart from its base, and a plain request gets both. In float32 it is asked for."""

import pytest
import torch

from swiftlite import Capability, InvalidRequestError, UnsupportedError, WeightSyncError, check_parity, gather_weights
from tests.support import models, oracle
from tests.support.engines import ENDLESS, probe, request, rollout

needs_adapters = pytest.mark.needs(Capability.ADAPTERS)


@pytest.fixture(scope="module")
def policies():
    return [models.with_lora(models.tiny(seed=1), seed=seed) for seed in (1, 2)]


@needs_adapters
def test_plain_request_gets_the_adapter_and_a_second_update_sends_it_alone(engine, policies):
    sizes = []
    for version, policy in enumerate(policies, 1):
        report = engine.update_weights(policy, merge_lora=False)
        sizes.append(report.bytes)
        oracle.assert_matches(policy, responses := probe(engine))
        assert (report.version, responses[0].choices[0].weight_versions) == (version, [version] * 4)
        assert [check_parity(engine, each).weights_match for each in policies] == [each is policy for each in policies]
    trained = sum(parameter.nbytes for parameter in policy.parameters() if parameter.requires_grad)
    assert sizes == [sum(parameter.nbytes for parameter in policy.parameters()), trained]
    oracle.assert_matches(policy, probe(engine, "policy"))
    oracle.assert_matches(models.tiny(seed=1), probe(engine, "base"))


@needs_adapters
def test_change_to_one_element_of_the_base_is_sent(engine):
    policy = models.with_lora(models.tiny())
    engine.update_weights(policy, merge_lora=False)
    policy.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight.data[3, 4] += 5
    engine.update_weights(policy, merge_lora=False)
    oracle.assert_matches(policy, probe(engine))


@needs_adapters
def test_base_is_sent_again_after_any_other_update(engine, reference, policies):
    engine.update_weights(policies[0], merge_lora=False)
    engine.update_weights({"model.norm.weight": torch.rand(64)}, partial=True)
    engine.update_weights(policies[1], merge_lora=False)
    oracle.assert_matches(policies[1], probe(engine))
    engine.update_weights(reference)
    oracle.assert_matches(reference, probe(engine))
    with pytest.raises(InvalidRequestError, match="no adapter 'policy'"):
        probe(engine, "policy")
    engine.update_weights(policies[1], merge_lora=False)
    oracle.assert_matches(policies[1], probe(engine))


@needs_adapters
def test_tensor_of_a_partial_update_gets_no_lora_on_top(engine, policies):
    engine.update_weights(policies[0], merge_lora=False)
    merged = {name: tensor for name, tensor in gather_weights(policies[0]) if "layers.0" in name}
    engine.update_weights(merged, partial=True)
    oracle.assert_matches(policies[0], probe(engine))


@needs_adapters
def test_named_adapter_takes_the_defaults_place_and_policy_replaces_it(engine, policies):
    engine.update_weights(policies[0], merge_lora=False)
    engine.update_weights(policies[1], adapter="a")
    oracle.assert_matches(policies[1], probe(engine, "a"))
    oracle.assert_matches(policies[0], probe(engine))
    engine.update_weights(policies[1], adapter="policy")
    oracle.assert_matches(policies[1], probe(engine))


@needs_adapters
def test_refused_adapter_leaves_the_old_base_too(engine, reference):
    diverged = models.with_lora(models.tiny(seed=1))
    diverged.base_model.model.model.layers[1].mlp.up_proj.lora_B["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(WeightSyncError, match="NaN"):
        engine.update_weights(diverged, merge_lora=False)
    oracle.assert_matches(reference, probe(engine))


@needs_adapters
def test_request_in_flight_never_runs_on_a_base_without_its_adapter(engine, reference, policies):
    before = engine.stream(request(), rollout(max_tokens=200))
    first = next(before)
    engine.update_weights(policies[0], merge_lora=False, in_flight="keep")
    assert {version for chunk in (first, *before) for version in chunk.choices[0].weight_versions} == {0}
    during = engine.stream(request(), ENDLESS)
    assert next(during).choices[0].weight_versions == [1]
    engine.update_weights(policies[1], merge_lora=False, in_flight="keep")
    assert next(chunk for chunk in during if chunk.choices[0].weight_versions == [2])
    during.close()


def test_base_by_name_needs_no_adapters_and_is_never_a_merged_model(engine, reference, policies):
    oracle.assert_matches(reference, probe(engine, "base"))
    engine.update_weights(policies[0])
    with pytest.raises(UnsupportedError, match="merged in"):
        probe(engine, "base")
