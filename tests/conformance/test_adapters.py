"""A request runs with the adapter that it names, on the base that the adapter was trained on, or it raises."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from swiftlite import (
    AdapterRequest,
    Capability,
    InvalidRequestError,
    RequestConfig,
    UnsupportedError,
    WeightSyncError,
    check_parity,
    gather_weights,
)
from tests.support import models, oracle
from tests.support.engines import ENDLESS, probe, request, rollout

pytestmark = pytest.mark.needs(Capability.ADAPTERS)


@pytest.fixture(scope="module")
def policies():
    return [models.with_lora(models.tiny(), seed=seed) for seed in (1, 2)]


def test_adapter_is_sent_without_the_base_and_replaced(engine, reference, policies):
    for version, policy in enumerate(policies, 1):
        report = engine.update_weights(policy, adapter="a")
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        assert (report.version, report.tensors) == (version, len(trained))
        assert report.bytes == sum(parameter.nbytes for parameter in trained)
        responses = probe(engine, "a")
        oracle.assert_matches(policy, responses)
        oracle.assert_differs(reference, responses)
        assert responses[0].choices[0].weight_versions == [version] * 4
    oracle.assert_matches(reference, probe(engine))


def test_adapters_in_flight_together_share_no_keys(engine, reference, policies):
    engine.update_weights(policies[0], adapter="a")
    engine.update_weights(policies[1], adapter="b")
    models_by_name = {None: reference, "a": policies[0], "b": policies[1]}
    streams = [
        engine.stream(request(50), rollout(max_tokens=30), adapter_request=name and AdapterRequest(name))
        for name in models_by_name
    ]
    for model, stream in zip(models_by_name.values(), streams, strict=True):
        choices = [chunk.choices[0] for chunk in stream]
        expected = oracle.logprobs(model, request(50).token_ids, [choice.token_ids[0] for choice in choices]).tolist()
        assert [choice.token_logprobs[0] for choice in choices] == pytest.approx(expected, abs=oracle.TOLERANCE)


def test_scores_use_the_adapter(engine, policies):
    engine.update_weights(policies[0], adapter="a")
    ids, adapter = models.random_ids(20), AdapterRequest("a")
    expected = oracle.logprobs(policies[0], ids[:1], ids[1:]).tolist()
    assert engine.score([ids], adapter_request=adapter)[0] == pytest.approx(expected, abs=oracle.TOLERANCE)


@pytest.mark.needs(Capability.BEAM_SEARCH)
def test_beams_use_the_adapter(engine, policies):
    engine.update_weights(policies[0], adapter="a")
    beams, adapter = RequestConfig(num_beams=2, max_tokens=3, logprobs=True), AdapterRequest("a")
    oracle.assert_matches(policies[0], engine.infer([request()], beams, adapter_request=adapter))


def test_engine_keeps_no_link_to_the_trainers_adapter(engine, policies):
    policy = models.with_lora(models.tiny(), seed=1)
    engine.update_weights(policy, adapter="a")
    for parameter in policy.parameters():
        parameter.data.zero_()
    oracle.assert_matches(policies[0], probe(engine, "a"))


def test_request_kept_in_flight_moves_to_the_new_adapter(engine, policies):
    engine.update_weights(policies[0], adapter="a")
    stream = engine.stream(request(50), ENDLESS, adapter_request=AdapterRequest("a"))
    assert next(stream).choices[0].weight_versions == [1]
    engine.update_weights(policies[1], adapter="a", in_flight="keep")
    assert next(chunk for chunk in stream if chunk.choices[0].weight_versions == [2])
    later = engine.stream(request(50), rollout(max_tokens=1), adapter_request=AdapterRequest("a"))
    stream.close()
    [[choice]] = [chunk.choices for chunk in later]
    expected = oracle.logprobs(policies[1], request(50).token_ids, choice.token_ids).tolist()
    assert choice.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)


def test_saved_adapter_is_read_again_when_its_files_change(engine, policies, tmp_path):
    for policy in policies:
        policy.save_pretrained(tmp_path)
        oracle.assert_matches(policy, probe(engine, "saved", tmp_path))
    engine.update_weights(tmp_path, adapter="a")
    oracle.assert_matches(policies[1], probe(engine, "a"))


def rename_keys(folder, rename):
    file = folder / "adapter_model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(file).items() if rename(name)}, file)


def edit_config(folder, **fields):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


DAMAGE = {
    "(?s)matching no module.*language_model": lambda folder: rename_keys(
        folder, lambda name: name.replace("model.layers", "model.language_model.layers")
    ),
    "(?s)missing.*up_proj": lambda folder: rename_keys(folder, lambda name: "up_proj" not in name and name),
    "not found": lambda folder: edit_config(folder, target_modules=["wq"]),
    "size mismatch": lambda folder: edit_config(folder, r=5),
    "pissa": lambda folder: edit_config(folder, init_lora_weights="pissa"),
    "adapter_config.json.*lora": lambda folder: edit_config(folder, peft_type="lora"),
    "cannot read": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"torn"),
    "not a PEFT checkpoint": lambda folder: (folder / "adapter_config.json").unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_saved_adapter_that_does_not_fit_is_refused(engine, policies, tmp_path, cause):
    policies[0].save_pretrained(tmp_path)
    DAMAGE[cause](tmp_path)
    with pytest.raises(WeightSyncError, match=cause):
        probe(engine, "saved", tmp_path)


def test_live_adapter_that_does_not_fit_leaves_the_old_one(engine, reference, policies):
    engine.update_weights(policies[0], adapter="a")
    diverged = models.with_lora(models.tiny())
    diverged.base_model.model.model.layers[1].mlp.up_proj.lora_B["default"].weight.data[0, 0] = torch.nan
    misfits = {
        "unknown to the engine: model.layers.2": models.with_lora(models.small(num_hidden_layers=3)),
        r"of shape \(48, 64\)": models.with_lora(models.small(intermediate_size=48)),
        "NaN.*layers.1.mlp.up_proj": diverged,
        "another base": models.with_lora(models.small(seed=1)),
        "no LoRA layer": reference,
        "pass the PEFT model itself": policies[1].state_dict(),
    }
    for cause, source in misfits.items():
        with pytest.raises(WeightSyncError, match=cause):
            engine.update_weights(source, adapter="a")
    with policies[1].disable_adapter(), pytest.raises(WeightSyncError, match="acts on no module"):
        engine.update_weights(policies[1], adapter="a")
    assert engine.weight_version == 1
    oracle.assert_matches(policies[0], probe(engine, "a"))


def test_adapter_is_never_added_to_one_that_is_merged_in(engine, policies):
    policy = policies[0]
    engine.update_weights(policy, adapter="a")
    engine.update_weights(policy)
    with pytest.raises(UnsupportedError, match="merged in"):
        probe(engine, "a")
    with pytest.raises(UnsupportedError, match='part="base"'):
        engine.update_weights(policy, adapter="a")
    engine.update_weights(gather_weights(policy, part="base"))
    assert check_parity(engine, policy, adapter_request=AdapterRequest("a")).weights_match
    oracle.assert_matches(policy, probe(engine, "a"))


def test_name_that_is_unknown_or_ambiguous_is_refused(engine, policies, tmp_path):
    engine.update_weights(policies[0], adapter="policy")
    with pytest.raises(InvalidRequestError, match="did you mean 'policy'"):
        probe(engine, "polcy")
    with pytest.raises(InvalidRequestError, match="leave the path out"):
        probe(engine, "policy", tmp_path)
    with pytest.raises(WeightSyncError, match="no adapter folder"):
        probe(engine, "other", tmp_path / "absent")
