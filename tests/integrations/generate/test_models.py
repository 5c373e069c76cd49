"""An attached model as it is wrapped, changed, copied and detached."""

import copy
import gc
import pickle

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import swiftlite
from swiftlite import EngineError, InferRequest, InvalidRequestError, RequestConfig, UnsupportedError, WeightSyncError
from tests.integrations.generate.support import (
    OPTIONS,
    assert_greedy_matches,
    assert_same,
    batch,
    original,
    warnings_in,
)
from tests.support import models


def assert_all_differ(outputs):
    assert len({str(output.tolist()) for output in outputs}) == len(outputs)


@pytest.mark.parametrize("share_weights", [True, False])
def test_the_engine_follows_any_change_of_the_weights(attach, served, share_weights):
    handle = attach(model := models.small(), share_weights=share_weights)
    outputs = [assert_greedy_matches(model)]
    model.load_state_dict(models.small(seed=1).state_dict())
    outputs.append(assert_greedy_matches(model))
    model.lm_head.weight.data.neg_()  # which no version counter sees
    outputs.append(assert_greedy_matches(model))
    assert_all_differ(outputs)

    version = handle.engine.weight_version
    handle.engine.sleep()
    assert_greedy_matches(model)
    assert (handle.engine.weight_version, handle.engine.shares_weights) == (version, share_weights)
    handle.engine.update_weights(models.small(seed=2))
    assert_greedy_matches(model)
    assert len(served) == 5


def test_an_engine_that_is_passed_in_takes_the_weights_and_stays_open(attach, load, served):
    other, model = models.small(seed=1), models.small()
    engine = load(other, **OPTIONS)
    with attach(model, engine) as handle:
        assert handle.engine is engine
        assert_greedy_matches(model)
    assert (served, engine.mismatched_weights(model)) == ([engine], [])
    assert_same(other.state_dict(), models.small(seed=1).state_dict())
    with pytest.raises(WeightSyncError):
        attach(smaller := models.small(intermediate_size=8), engine)
    assert "generate" not in vars(smaller)


def test_a_cast_or_a_new_vocabulary_gets_a_new_engine(attach, served):
    model = models.small().bfloat16()
    first = attach(model).engine
    assert_greedy_matches(model.float())
    model.resize_token_embeddings(1030, mean_resizing=False)
    model.lm_head.weight.data[1028:] = 100 * torch.ones(2, 64) * torch.tensor([[1], [-1]])
    assert (assert_greedy_matches(model)[:, -1] >= 1028).all()
    assert len({first, *served}) == 3
    with pytest.raises(EngineError, match="closed"):
        first.score([[1, 2]])


@pytest.mark.parametrize("share_weights", [True, False])
def test_peft(attach, served, caplog, share_weights):
    model = models.with_lora(models.small(), task_type="CAUSAL_LM")
    model.add_adapter("other", LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False))
    attach(model.eval(), share_weights=share_weights)
    outputs = [assert_greedy_matches(model)]
    with model.disable_adapter():
        outputs.append(assert_greedy_matches(model, models.small()))
    model.set_adapter("other")
    outputs.append(assert_greedy_matches(model))
    assert_all_differ(outputs)

    mixed = model.generate(**batch(), max_new_tokens=4, adapter_names=["default", "__base__", "other"])
    assert_same(mixed, torch.stack([output[row] for row, output in enumerate(outputs)]))
    assert "adapter_names" in warnings_in(caplog)[0]
    assert_same(assert_greedy_matches(model.merge_and_unload()), outputs[2])
    assert len(served) == 4


def test_peft_after_attach(attach, served, caplog):
    attach(model := models.small())
    before = assert_greedy_matches(model)
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    prompted = get_peft_model(model, config).generate(**batch(), max_new_tokens=4)
    assert "prompt-learning" in warnings_in(caplog)[0]
    assert_all_differ([before, prompted, assert_greedy_matches(models.with_lora(model))])
    assert len(served) == 2


def test_wrappers(attach, served):
    model = models.small()
    attach(compiled := torch.compile(torch.nn.DataParallel(model), backend="eager"))
    assert_greedy_matches(compiled.module)
    assert_greedy_matches(torch.compile(model, backend="eager"))
    assert len(served) == 2


def test_the_transformers_backend_does_not_call_back(attach, load, served):
    handle = attach(model := models.small(), backend="transformers")
    expected = assert_greedy_matches(model, **batch([5]))[0].tolist()
    [response] = load(model, "transformers").infer([InferRequest(token_ids=expected[:5])], RequestConfig(max_tokens=4))
    assert response.choices[0].token_ids == expected[5:]
    assert served[:-1] == [handle.engine]


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_copy_generates_by_itself(attach, served, tmp_path, with_lora):
    model = models.with_lora(models.small(), task_type="CAUSAL_LM") if with_lora else models.small()
    attach(model)
    expected = assert_greedy_matches(model)
    model.save_pretrained(tmp_path)
    pickled = pickle.dumps(model)
    assert b"swiftlite" not in pickled
    copies = [copy.deepcopy(model), pickle.loads(pickled)]
    copies += [] if with_lora else [type(model).from_pretrained(tmp_path)]
    model.lm_head.weight.data.neg_()
    for each in copies:
        assert_same(assert_greedy_matches(each), expected)
    assert len(served) == 1
    own = attach(copies[0]).engine
    assert_same(assert_greedy_matches(copies[0]), expected)
    assert served[1:] == [own]


def test_it_lasts_until_detach_or_until_a_wrapper_is_attached(served):
    model = models.small()
    attributes = set(vars(model))
    swiftlite.attach(model, **OPTIONS)
    gc.collect()
    wrapper = torch.nn.DataParallel(model)
    with pytest.raises(InvalidRequestError, match="max_model_len"):
        swiftlite.attach(wrapper, max_model_len=0)
    assert_greedy_matches(model)
    with swiftlite.attach(wrapper, **OPTIONS) as handle:
        kept = model.generate
        assert_greedy_matches(model)
    handle.detach()
    assert set(vars(model)) == attributes
    assert_same(kept(**batch(), max_new_tokens=4), assert_greedy_matches(model))
    assert len({*served}) == len(served) == 2
    for engine in served:
        with pytest.raises(EngineError, match="closed"):
            engine.score([[1, 2]])


def test_with_no_tokenizer_the_engine_takes_only_ids(attach):
    with pytest.raises(InvalidRequestError, match="pass tokenizer="):
        attach(models.small()).engine.infer([InferRequest(prompt="Hello")])
    with pytest.raises(InvalidRequestError, match="found no tokenizer"):
        attach(models.small(), tokenizer="./nowhere")


def test_tokens_that_the_checkpoints_tokenizer_lacks_are_sampled(attach, checkpoint, served):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    known = model.config.vocab_size
    model.resize_token_embeddings(known + 2, mean_resizing=False)
    model.lm_head.weight.data[known:] = 100 * torch.ones(2, 64) * torch.tensor([[1], [-1]])
    with attach(model) as handle:
        assert handle.engine.tokenizer.encode("Hello") == models.encode("Hello")
        assert (assert_greedy_matches(model)[:, -1] >= known).all()
    attach(model, tokenizer=models.smol_tokenizer())
    assert_greedy_matches(model)
    assert (len(served), len(models.smol_tokenizer())) == (2, known)


def test_a_generate_that_is_not_transformers_own_is_refused(attach):
    model = models.small()
    model.generate = lambda **kwargs: original(model, **kwargs)[:, 1:]
    with pytest.raises(UnsupportedError, match="a generate of its own"):
        attach(model)
    with pytest.raises(UnsupportedError, match="language-model head"):
        attach(model.model)


@pytest.mark.parametrize("share_weights", [True, False])
def test_model_that_the_engine_comes_to_refuse_runs_the_original(attach, served, caplog, share_weights):
    attach(model := models.small(), share_weights=share_weights)
    forward = model.model.norm.forward
    model.model.norm.forward = lambda hidden: -forward(hidden)
    assert_greedy_matches(model)
    assert (served, "replaced forward of model.norm" in caplog.text) == ([], True)
