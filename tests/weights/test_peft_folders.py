"""Whatever PEFT saves, by every route, against the forward pass of the model that PEFT's auto class loads."""

import dataclasses
import json
import typing

import huggingface_hub
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from infer_engines.backends.base import ModelRequest
from infer_engines.backends.external.checkpoint import open_checkpoint
from infer_engines.weights.adapter_config import INITS_THAT_KEEP_THE_BASE, REFUSED_FIELDS
from swiftlite import (
    AdapterRequest,
    Capability,
    InferRequest,
    InvalidRequestError,
    UnsupportedError,
    WeightSyncError,
    check_parity,
    gather_weights,
)
from tests.conformance.test_adapters import edit_config, rename_keys
from tests.support import models, oracle
from tests.support.engines import probe, rollout
from tests.support.peft_folders import CASES, TIED, TOKENS, VOCAB, Case, as_peft_loads, qwen3_5
from tests.support.servers import served
from tests.support.training import assert_unchanged, snapshot, train_step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CHANGING_INITS = ("pissa", "pissa_niter_[number of iters]", "olora", "loftq", "corda", "astra", "lora_ga")
# The fields that no case has to set.
NO_EFFECT_ONCE_SAVED = {
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),  # of `init_lora_weights`
}
TESTED_BELOW = {"peft_type", "task_type", "base_model_name_or_path", "revision", "kasa_config"}


@pytest.fixture(autouse=True)
def new_rows_without_noise(monkeypatch):
    """transformers draws a resized embedding's new rows closely around the mean, so no two loads of PEFT's agree."""
    normal = torch.distributions.MultivariateNormal
    monkeypatch.setattr(normal, "sample", lambda self, sample_shape: self.mean.expand(*sample_shape, -1))


def assert_matches(model, engine, adapter=None, path=None):
    """After a prompt that has the trainable tokens, and the last ids, which are the added ones."""
    size = model.config.vocab_size
    prompt = InferRequest(token_ids=[5, 7, 101, size - 1, 103, size - 2, 9])
    request = adapter and AdapterRequest(adapter, path)
    oracle.assert_matches(model, engine.infer([prompt], rollout(n=2, max_tokens=3), adapter_request=request))


def test_every_field_of_a_newer_lora_config_is_classified():
    """A new field needs a case in `CASES`, a refusal, or a reason why it cannot change the saved model."""
    fields = {field.name: field for field in dataclasses.fields(peft.LoraConfig)}
    in_cases = {name for case in CASES.values() for name in case.lora}
    assert fields.keys() - in_cases - REFUSED_FIELDS.keys() - NO_EFFECT_ONCE_SAVED - TESTED_BELOW == set()
    hint = typing.get_type_hints(peft.LoraConfig)["init_lora_weights"]
    inits = {init for kind in typing.get_args(hint) for init in typing.get_args(kind)}
    assert "gaussian" in inits
    assert inits - {*INITS_THAT_KEEP_THE_BASE, *CHANGING_INITS} == set()


@pytest.mark.parametrize("name", CASES)
def test_every_route_gives_pefts_logprobs(load, tmp_path, name):
    case, folder = CASES[name], tmp_path / "adapter"
    policy = case.save(tmp_path)
    saved, before = as_peft_loads(folder), snapshot(policy)
    engine = load(str(folder))
    assert_matches(saved, engine)
    assert engine.backend_name == load(str(tmp_path / "base")).backend_name
    assert_matches(policy, load(policy))

    shape = {"vocab_size": saved.config.vocab_size, "num_hidden_layers": saved.config.num_hidden_layers}
    other = case.base(seed=1, **shape)
    engine = load(other, share_weights=False)
    for merge_lora in (None,) if case.merges_only else (None, False):
        for source, model in ((folder, saved), (policy, policy)):
            engine.update_weights(other)
            engine.update_weights(source, merge_lora=merge_lora)
            assert_matches(model, engine)
    assert check_parity(engine, policy).weights_match

    engine = load(str(tmp_path / "base"))
    if case.keeps_shape and not case.merges_only:
        engine.update_weights(policy, adapter="live")
        assert_matches(policy, engine, "live")
        assert_matches(saved, engine, "saved", folder)
    else:
        with pytest.raises((UnsupportedError, WeightSyncError), match=r"merge it|shape|another base|unknown|vocab"):
            engine.update_weights(policy, adapter="live")
    assert_unchanged(policy, before)


@pytest.mark.parametrize("name", ["added tokens, saved whole", "reordered layers", "newer: added tokens, tied"])
def test_saved_adapter_of_another_shape_is_refused_beside_its_base(load, tmp_path, name):
    CASES[name].save(tmp_path)
    with pytest.raises(WeightSyncError, match=r"(vocabulary|layer_replication).*load an engine from it"):
        probe(load(str(tmp_path / "base")), "saved", tmp_path / "adapter")


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("name", ["added tokens, saved whole", "repeated layers"])
def test_other_library_starts_in_the_adapters_shape(load, tmp_path, name, is_live):
    policy = CASES[name].save(tmp_path)
    request = ModelRequest(policy if is_live else tmp_path / "adapter", None, "float32", "cpu", None, None, False)
    with open_checkpoint(request, "vllm") as checkpoint, checkpoint.scratch:
        assert not checkpoint.has_weights
        blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(checkpoint.place))
        engine = load(blank, share_weights=False)
        assert engine.core.backend.layout().specs == checkpoint.layout.specs
        engine.update_weights(checkpoint.first_update)
    assert_matches(policy, engine)


def test_other_library_refuses_a_layer_in_the_place_of_another_kind(tmp_path):
    """PEFT leaves `layer_types` as it was, so the trainer's attention kernel decides which layers have the window."""
    Case({"layer_replication": [[1, 2], [0, 1]]}, {"model_type": "gemma2", "sliding_window": 3}).save(tmp_path)
    request = ModelRequest(tmp_path / "adapter", None, "float32", "cpu", None, None, False)
    with pytest.raises(UnsupportedError, match=r"full_attention.*sliding_attention"), open_checkpoint(request, "vllm"):
        pass


def test_live_adapter_with_fewer_layers_is_refused_beside_its_base(load):
    policy = models.with_lora(models.small(), layer_replication=[[0, 1]])
    with pytest.raises(WeightSyncError, match="num_hidden_layers is 1"):
        load(models.small()).update_weights(policy, adapter="a")


def test_vocabulary_that_was_padded_past_the_tokenizer_loads(load, tmp_path):
    """PEFT's auto class cannot load this one."""
    model = AutoModelForCausalLM.from_pretrained(models.save(models.tiny(), tmp_path / "base"))
    model.resize_token_embeddings(VOCAB + 40)
    (policy := models.with_lora(model, modules_to_save=["lm_head"])).save_pretrained(tmp_path / "adapter")
    ids = [5, VOCAB + 39, 7, 8]
    [scores] = load(str(tmp_path / "adapter")).score([ids])
    assert scores[-1] == pytest.approx(oracle.logprobs(policy, ids[:-1], ids[-1:]).item(), abs=oracle.TOLERANCE)


def test_base_whose_own_tokenizer_is_past_its_embedding_is_not_resized(load, tmp_path):
    policy = Case().save(tmp_path)
    CASES["added tokens in the tokenizer alone"].save(tmp_path / "other")
    for file in (tmp_path / "other/adapter").glob("tokenizer*"):
        for folder in ("base", "adapter"):
            (tmp_path / folder / file.name).write_bytes(file.read_bytes())
    engine = load(str(tmp_path / "adapter"))
    assert_matches(policy, engine)
    engine.update_weights(policy)


@pytest.mark.parametrize("tokens", [{}, TOKENS], ids=["lora", "newer: with trainable tokens"])
def test_folder_updates_an_engine_whose_head_a_merge_has_untied(load, tmp_path, tokens):
    policy = Case({"target_modules": ["lm_head"], **tokens}, TIED, {"save_embedding_layers": False}).save(tmp_path)
    engine = load(str(tmp_path / "adapter"))
    engine.update_weights(tmp_path / "adapter")
    assert_matches(policy, engine)


@pytest.mark.parametrize(
    "name", ["lora_bias", "lora_bias where there is no bias", "newer: trainable tokens, tied and scaled"]
)
def test_16_bit_engine_keeps_the_whole_adapter_apart(load, tmp_path, name):
    CASES[name].save(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", torch_dtype=torch.bfloat16)
    policy = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    ids, base_request = [[5, 7, 101, 103, 9, 7]], AdapterRequest("base")
    untrained = load(str(tmp_path / "base"), dtype="bfloat16", kernels=False).score(ids)
    engine = load(str(tmp_path / "adapter"), dtype="bfloat16", kernels=False)
    assert check_parity(engine, policy).weights_match
    assert engine.score(ids, adapter_request=base_request) == untrained != engine.score(ids)
    assert engine.update_weights(policy).bytes < 100_000  # a tenth of the embedding


def test_newer_rows_and_biases_reach_a_server(load, tmp_path):
    policy = Case({"lora_bias": True, "trainable_token_indices": [7, 101]}).save(tmp_path)
    with served(load(str(tmp_path / "base")), admin_key="key") as server:
        engine = load(server.url, "remote", admin_key="key")
        assert_matches(policy, engine, "saved", tmp_path / "adapter")
        engine.update_weights(policy)
        assert_matches(policy, engine)
        assert check_parity(engine, policy).weights_match


def test_lora_bias_without_a_bias_is_never_dropped_in_a_merge(load, monkeypatch):
    policy = models.with_lora(models.small(), lora_bias=True)
    engine = load(base := models.small(), share_weights=False)
    for merge in (lambda: engine.update_weights(policy, merge_lora=True), lambda: dict(gather_weights(policy))):
        with pytest.raises(UnsupportedError, match=r"lora_bias cannot be merged.*\.bias"):
            merge()
    monkeypatch.setattr(engine.core.backend, "capabilities", engine.capabilities - {Capability.ADAPTERS})  # as LMDeploy
    with pytest.raises(UnsupportedError, match="cannot be kept apart either"):
        engine.update_weights(policy)
    oracle.assert_matches(base, probe(engine))


def test_newer_trainable_tokens_outlast_a_partial_update_of_every_lora(load, tmp_path):
    policy = Case({"trainable_token_indices": [7, 101], "target_modules": ["q_proj"]}).save(tmp_path)
    engine = load(str(tmp_path / "adapter"), merge_lora=False)
    engine.update_weights({name: tensor for name, tensor in gather_weights(policy) if "q_proj" in name}, partial=True)
    assert_matches(policy, engine)


@pytest.mark.parametrize("options", [{"kernels": False}, {"graphs": True}], ids=["plain", "graphs"])
def test_newer_shared_model_keeps_a_lora_on_a_linear_layers_parameter(load, options):
    policy = models.with_lora(models.small(), target_modules=[], target_parameters=["q_proj.weight", "up_proj.weight"])
    assert_matches(policy, load(policy, share_weights=True, **options))


def test_newer_trainable_tokens_follow_each_step_and_a_merge(load):
    policy = models.with_lora(models.small(tie_word_embeddings=True), trainable_token_indices=[7, 101])
    shared, private = load(policy, graphs=True), load(policy, share_weights=False, merge_lora=False, graphs=True)
    for _ in range(2):
        for name, parameter in policy.named_parameters():
            if "trainable_tokens_delta" in name:
                parameter.data += 0.3
        private.update_weights(policy)
        assert_matches(policy, shared)
        assert_matches(policy, private)
    assert_matches(models.small(tie_word_embeddings=True), shared, "base")
    policy.merge_adapter()
    private.update_weights(policy, merge_lora=True)
    assert_matches(policy, private)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_newer_lora_on_a_convolution_merges_as_peft_computes_it(options):
    policy = models.with_lora(qwen3_5(), target_modules=["patch_embed.proj"], **options)
    merged = qwen3_5()
    merged.load_state_dict(dict(gather_weights(policy)))
    ours, theirs = (model.model.visual.patch_embed for model in (merged, policy.get_base_model()))
    pixels = torch.randn(3, ours.proj.weight[0].numel())
    torch.testing.assert_close(ours(pixels), theirs(pixels), atol=1e-4, rtol=1e-4)
    with pytest.raises(WeightSyncError, match="convolution with groups"):
        dict(gather_weights(models.with_lora(qwen3_5(), target_modules=["conv1d"], r=48)))


def test_newer_text_only_model_updates_a_multimodal_engine(load, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(models.save(qwen3_5(), tmp_path))
    train_step(model)
    model.to(torch.bfloat16).float().eval()  # which also rounds the rotary frequencies
    engine, whole = load(other := qwen3_5(seed=1), share_weights=False), qwen3_5()
    report = engine.update_weights(model, partial=True)
    assert set(report.missing) == {name for name in other.state_dict() if "visual" in name}
    oracle.assert_matches(model, probe(engine))
    engine.sleep(level=2)
    engine.update_weights(model)
    engine.wake_up()
    oracle.assert_matches(model, probe(engine))
    assert not any("visual" in name for name in check_parity(engine, whole).mismatched)
    model.name_or_path = str(tmp_path / "moved")
    with pytest.raises(WeightSyncError, match=r"missing \(partial=True allows that\).*visual"):
        engine.update_weights(model)


def test_newer_adapter_of_the_multimodal_class_still_loads(load, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(models.save(qwen3_5(), tmp_path / "base"))
    (policy := models.with_lora(model)).save_pretrained(tmp_path / "adapter")
    oracle.assert_matches(policy, probe(load(str(tmp_path / "adapter"))))


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"kasa_config": {"beta": 0.1}}],
    ids=["pissa", "olora", "newer: kasa"],
)
def test_changed_base_is_made_again_by_a_load_and_refused_by_an_update(load, tmp_path, options):
    policy = Case(options).save(tmp_path)
    assert_matches(as_peft_loads(tmp_path / "adapter"), load(str(tmp_path / "adapter")))
    assert_matches(policy, load(policy))
    engine = load(str(tmp_path / "base"))
    for adapter in (None, "a"):
        with pytest.raises(WeightSyncError, match=f"{next(iter(options))}.* had changed"):
            engine.update_weights(tmp_path / "adapter", adapter=adapter)
    engine.update_weights(policy)
    assert_matches(policy, engine)


REFUSED = {
    **{name: {name: {"top_k": 1}} for name in ("arrow_config", "megatron_config")},
    "alora_invocation_tokens": {"alora_invocation_tokens": [5]},
    **{init: {"init_lora_weights": init} for init in ("pissa_niter_4", "corda", "astra", "lora_ga")},
    "prompt-learning": {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 2},
    "peft_type 'lora'": {"peft_type": "lora"},
    "lora_alpha in .* must be a number": {"lora_alpha": "12"},
    "r in .* must be a whole number": {"r": 4.0},
    r"size mismatch for \S+q_proj.lora_A": {"r": 5},
    r"model\.norm": {"modules_to_save": ["model.norm"]},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_folder_that_cannot_be_right_is_refused_by_name(load, tmp_path, cause):
    Case().save(tmp_path)
    edit_config(tmp_path / "adapter", **REFUSED[cause])
    with pytest.raises(InvalidRequestError, match=cause):
        load(str(tmp_path / "adapter"))
    with pytest.raises(WeightSyncError, match=cause):
        load(str(tmp_path / "base")).update_weights(tmp_path / "adapter")


def test_newer_live_alora_is_refused(load):
    policy = models.with_lora(models.small(), task_type="CAUSAL_LM", alora_invocation_tokens=[5])
    with pytest.raises(WeightSyncError, match="ALoraLinearVariant"):
        load(policy)


def test_head_of_another_task_is_refused(load, tmp_path):
    Case({"modules_to_save": ["lm_head"]}).save(tmp_path)
    rename_keys(tmp_path / "adapter", lambda name: name.replace("lm_head", "score"))
    edit_config(tmp_path / "adapter", task_type="SEQ_CLS", modules_to_save=["score"])
    with pytest.raises(UnsupportedError, match="adapter for the task SEQ_CLS"):
        load(str(tmp_path / "adapter"))
    edit_config(tmp_path / "adapter", task_type=None)
    with pytest.raises(InvalidRequestError, match=r"(?s)matching no module.*score"):
        load(str(tmp_path / "adapter"))


def test_base_with_a_tensor_of_another_shape_is_refused_by_name(load, tmp_path):
    file = tmp_path / "config.json"
    models.save(models.small(), tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"intermediate_size": 32}))
    with pytest.raises(InvalidRequestError, match=r"mlp\.down_proj\.weight.*another shape"):
        load(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_that_was_edited_on_windows_loads(load, tmp_path, encoding):
    policy, file = Case().save(tmp_path), tmp_path / "adapter/adapter_config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_matches(policy, load(str(tmp_path / "adapter")))


def test_named_adapters_are_in_subfolders(load, tmp_path):
    policy = Case().save(tmp_path)
    policy.add_adapter("critic", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    policy.set_adapter("critic")
    policy.save_pretrained(tmp_path / "run", selected_adapters=["critic"])
    engine = load(str(tmp_path / "run/critic"))
    assert_matches(policy, engine)
    for call in (load, engine.update_weights, lambda path: probe(engine, "a", path)):
        with pytest.raises((InvalidRequestError, WeightSyncError), match=r"such as .*run/critic"):
            call(str(tmp_path / "run"))


def test_base_is_loaded_at_the_revision_that_the_adapter_names(load, tmp_path, monkeypatch):
    policy = Case().save(tmp_path)
    edit_config(tmp_path / "adapter", base_model_name_or_path="someone/model", revision="step-1000")
    snapshots = {("someone/model", "step-1000"): tmp_path / "base"}  # in place of the hub
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: snapshots[name, revision])
    assert_matches(policy, load(str(tmp_path / "adapter")))
