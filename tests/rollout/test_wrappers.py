"""A user's wrapper round an engine serves as one, also if it was written for the first release's protocol."""

import copy

import pytest
import torch
from datasets import Dataset
from lm_eval.api.instance import Instance
from transformers import TrainerState
from trl import GRPOConfig, GRPOTrainer

from swiftlite import (
    InferEngine,
    InferRequest,
    InvalidRequestError,
    RequestConfig,
    UnsupportedError,
    check_parity,
    evaluate,
    load_engine,
    rollout,
)
from swiftlite.evaluation.harness import SwiftliteLM
from tests.support import models, oracle, vision
from tests.support.engines import rollout as config
from tests.support.files import SUMS, chat

CONTEXT = 64
PROTOCOL = [name for name in vars(InferEngine) if not name.startswith("_")]
RELEASED = """tokenizer capabilities weight_version shares_weights infer infer_iter infer_async stream stream_async
    score abort update_weights update_weights_async sleep wake_up flush_cache stats close"""


class Delegating:
    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)


def forwarding(class_name, names):
    def init(self, engine):
        self._engine = engine

    members = {name: property(lambda self, name=name: getattr(self._engine, name)) for name in names}
    context_manager = {"__enter__": lambda self: self, "__exit__": lambda self, *exc_info: self.close()}
    return type(class_name, (), {"__init__": init, **context_manager, **members})


Forwarding, Released = forwarding("Forwarding", PROTOCOL), forwarding("Released", RELEASED.split())
complete = pytest.mark.parametrize("wrap", [Delegating, Forwarding])
every = pytest.mark.parametrize("wrap", [Delegating, Forwarding, Released])


@pytest.fixture(scope="module")
def engine(checkpoint):
    with load_engine(checkpoint, dtype="float32", device="cpu", max_model_len=CONTEXT) as engine:
        yield engine


@pytest.fixture(scope="module")
def vlm():
    model, processor = vision.tiny_vlm("llava")
    with load_engine(model, tokenizer=processor, device="cpu") as engine:
        yield engine, processor


@complete
def test_parity_compares_the_weights(engine, reference, wrap):
    assert check_parity(wrap(engine), reference).weights_match is True
    changed = copy.deepcopy(reference)
    with torch.no_grad():
        changed.model.norm.weight[0] += 1e-3
    report = check_parity(wrap(engine), changed)
    assert (report.weights_match, report.mismatched) == (False, ("model.norm.weight",))


def test_parity_says_that_it_cannot_compare_the_weights(engine, reference, caplog):
    report = check_parity(Released(engine), reference)
    assert (report.weights_match, report.mismatched) == (None, None)
    assert report.max_gap < oracle.TOLERANCE
    assert "Released does not forward mismatched_weights" in caplog.text


@complete
def test_rollout_has_the_pixels_of_its_images(vlm, wrap):
    engine, processor = vlm
    prompts = [InferRequest("<image>What is this?", [image := vision.picture()])]
    batch = rollout.generate(wrap(engine), prompts, config())
    pixels = processor.image_processor([image], return_tensors="pt")["pixel_values"]
    assert torch.equal(batch.model_inputs["pixel_values"], pixels)
    assert torch.equal(batch.completion_ids, rollout.generate(engine, prompts, config()).completion_ids)


def test_rollout_without_vision_takes_text_and_names_what_images_need(vlm):
    engine, _ = vlm
    text, expected = (rollout.generate(each, ["Hi"], config()) for each in (Released(engine), engine))
    assert torch.equal(text.completion_ids, expected.completion_ids)
    with pytest.raises(UnsupportedError, match=r"needs engine\.vision, which this wrapper does not forward"):
        rollout.generate(Released(engine), [InferRequest("<image>", [vision.picture()])], config())


@every
def test_trl_rollout_samples_from_the_trainers_weights(load, checkpoint, tmp_path, wrap):
    engine = load(checkpoint)
    hook = rollout.trl_rollout(wrap(engine))
    trainer = GRPOTrainer(
        model=models.tiny(seed=1),
        processing_class=copy.copy(models.smol_tokenizer()),
        reward_funcs=lambda prompts, **columns: [0.0] * len(prompts),
        train_dataset=Dataset.from_dict({"prompt": [chat("Hi")]}),
        args=GRPOConfig(output_dir=str(tmp_path), max_completion_length=4, bf16=False, use_cpu=True),
    )
    trainer.state = TrainerState(global_step=7)
    [prompt], [completion], [logprobs] = hook([chat("Hi")], trainer).values()
    assert logprobs == pytest.approx(oracle.logprobs(trainer.model, prompt, completion).tolist(), abs=oracle.TOLERANCE)
    assert engine.weight_version == 7


@every
def test_evaluate(engine, wrap):
    short = RequestConfig(temperature=0, max_tokens=3)
    answers = [row["response"] for row in evaluate(engine, SUMS[:2], "acc", short).rows]
    rows = [SUMS[0] | {"answer": answers[0]}, SUMS[1]]
    evaluation = evaluate(wrap(engine), rows, "acc", short)
    assert ([row["response"] for row in evaluation.rows], evaluation.scores["acc"].value) == (answers, 0.5)


def rolling_logprob(model):
    """Of a text that fills several windows, so that their length shows."""
    return model.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, ("Six boxes of nails. " * 20,), 0)])


@complete
def test_harness_takes_the_engines_context(engine, wrap):
    model = SwiftliteLM(wrap(engine))
    assert model.max_length == CONTEXT
    assert rolling_logprob(model) == pytest.approx(rolling_logprob(SwiftliteLM(engine)), abs=1e-3)


@pytest.mark.parametrize("max_length", [CONTEXT // 2, CONTEXT])
def test_harness_without_max_model_len_scores_alike_given_max_length(engine, max_length):
    ours, expected = (SwiftliteLM(each, max_length=max_length) for each in (Released(engine), engine))
    assert rolling_logprob(ours) == pytest.approx(rolling_logprob(expected), abs=1e-3)


def test_harness_without_max_model_len_needs_a_max_length_that_fits(engine):
    with pytest.raises(InvalidRequestError, match="Released does not forward max_model_len: add it, or set max_length"):
        SwiftliteLM(Released(engine))
    with pytest.raises(InvalidRequestError, match=f"{CONTEXT + 1} tokens.*{CONTEXT}"):
        SwiftliteLM(Released(engine), max_length=CONTEXT + 1)
