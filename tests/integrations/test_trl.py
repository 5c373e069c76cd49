"""`attach` on TRL's real trainers, with no vLLM installed."""

import gc
import importlib.metadata
import weakref
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from transformers import Trainer, TrainerCallback, TrainingArguments

import swiftlite
from infer_engines import cpu
from infer_engines.backends.native.backend import NativeBackend
from infer_engines.engine.engine import Engine
from swiftlite import Capability, EngineError, InvalidRequestError, UnsupportedError, attach
from swiftlite.rollout import trl_rollout
from tests.support import models, oracle, trl
from tests.support.engines import probe
from tests.support.trl import CHATS, GAP, logged, make_trainer, record

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


class Teacher:
    """In place of the client of a teacher's vLLM server."""

    def __init__(self, **options):
        self.model = models.tiny(seed=1)

    def get_sequence_logprobs(self, sequences, prompt_lengths, top_logprobs, temperature):
        rows = []
        for ids, start in zip(sequences, prompt_lengths, strict=True):
            scores = (oracle.logits(self.model, ids[:start], ids[start:]) / temperature).log_softmax(-1)
            actual = torch.tensor(ids[start:])[:, None]
            rows.append([each.tolist() for each in (*scores.topk(top_logprobs), scores.gather(1, actual), actual)])
        names = ("logprobs", "logprob_token_ids", "actual_logprobs", "actual_token_ids")
        return dict(zip(names, zip(*rows, strict=True), strict=True))


@pytest.fixture
def inferred(monkeypatch):
    """The engine and the responses of each call."""
    calls, infer = [], Engine.infer

    def recorded(engine, *arguments, **options):
        calls.append((engine, infer(engine, *arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(Engine, "infer", recorded)
    return calls


def assert_asleep(engine):
    with pytest.raises(EngineError, match="asleep"):
        probe(engine)


@pytest.mark.parametrize("kind", trl.MODULES)
def test_each_trainer_samples_from_its_current_weights(tmp_path, monkeypatch, caplog, kind):
    monkeypatch.setattr("trl.generation.vllm_client.VLLMClient", Teacher)
    settings = {
        "ServerDistillation": {"teacher_model_server_url": "http://127.0.0.1"},
        "GOLD": {"vllm_sync_frequency": 3},
        "SDPO": {"distillation_weight": 0.5},
    }
    trainer = make_trainer(tmp_path, kind, temperature=0.8, **settings.get(kind, {}))
    trainer.model.generate = None
    with attach(trainer, share_weights=False):
        calls = record(trainer)
        trainer.train()
    assert [call.step for call in calls] == [0, 1]
    with pytest.raises(AssertionError):  # so the policy did move
        calls[1].assert_from(models.tiny(), 0.8)
    assert [each for each in caplog.records if each.name == "swiftlite"] == []


class Counter:
    def reset(self, **columns):
        pass

    def double(self, number: int) -> int:
        """Doubles a number.

        Args:
            number: Any number.
        """
        return 2 * number


@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
@pytest.mark.parametrize(
    ("kind", "tools", "share"),
    [
        ("GRPO", {"tools": [trl.double]}, True),
        ("GRPO", {"environment_factory": Counter}, False),
        ("Distillation", {"tools": [trl.double]}, True),
    ],
)
def test_later_turns_find_the_earlier_ones_cached(tmp_path, inferred, kind, tools, share):
    trainer = make_trainer(tmp_path, kind, logging_steps=1, **trl.tool_caller(), **tools)
    with attach(trainer, share_weights=share):
        calls = record(trainer)
        trainer.train()
        assert_asleep(inferred[0][0])
    assert logged(trainer, "tools/failure_frequency") == [0, 0]
    for step in (0, 1):
        first, *later = [responses for call, (_, responses) in zip(calls, inferred, strict=True) if call.step == step]
        assert min(response.usage.cached_tokens for response in first) == 0
        assert later
        start = first[0].usage.prompt_tokens
        assert all(response.usage.cached_tokens > start // 2 for responses in later for response in responses)
    if kind == "GRPO":
        assert max(logged(trainer, GAP)) < oracle.TOLERANCE


@pytest.mark.parametrize(
    ("settings", "has_masks"),
    [
        ({"top_k": 5, "top_p": 0.9, "temperature": 0.7}, True),
        ({"top_p": 0.5}, False),  # TRL refuses this and the next under use_vllm
        ({"top_k": 5, "repetition_penalty": 1.5}, False),
    ],
)
def test_importance_correction_compares_like_with_like(tmp_path, settings, has_masks):
    trainer = make_trainer(tmp_path, logging_steps=1, **settings)
    with attach(trainer):
        calls = record(trainer)
        trainer.train()
    assert [call.masks is not None for call in calls] == [has_masks] * 2
    assert max(logged(trainer, GAP)) < oracle.TOLERANCE


def test_backend_with_no_masks_or_seeds_and_only_filtered_logprobs(tmp_path, load, monkeypatch, caplog):
    def check(backend, job):  # as vLLM's
        if getattr(job, "decoding", None) and job.decoding.logprobs_mode == "temperature":
            raise UnsupportedError("it reports only sampled logprobs")

    engine = load(models.tiny(), share_weights=False)
    monkeypatch.setattr(NativeBackend, "check", check)
    monkeypatch.setattr(Engine, "capabilities", engine.capabilities - {Capability.SAMPLING_MASK, Capability.SEED})
    trainer = make_trainer(tmp_path, top_k=5, temperature=0.7, logging_steps=1)
    attach(trainer, engine)
    trainer.train()
    assert max(logged(trainer, GAP)) < oracle.TOLERANCE
    assert (caplog.text.count("no sampling masks"), caplog.text.count("further forward pass")) == (1, 1)

    monkeypatch.setattr(Engine, "score", mock.Mock(side_effect=UnsupportedError("only at temperature 1")))
    with pytest.raises(UnsupportedError, match="vllm_importance_sampling_correction=False"):
        trainer._generate(CHATS[:1])
    attach(trainer := make_trainer(tmp_path, top_k=5, vllm_importance_sampling_correction=False), engine)
    assert len(trainer._generate(CHATS[:1])[1]) == 1


def test_vespo_trains_without_a_correction_that_it_cannot_use(tmp_path, caplog):
    trainer = make_trainer(tmp_path, loss_type="vespo", max_steps=1, logging_steps=1)
    with attach(trainer):
        trainer.train()
    assert logged(trainer, GAP) == []
    assert "VESPO trains without" in caplog.text


def test_candidates_are_the_likeliest_and_then_the_sampled_id(tmp_path):
    trainer = make_trainer(tmp_path, "RLOO", generation_kwargs={"logprobs": 3})
    with attach(trainer):
        calls = record(trainer)
        trainer._generate(CHATS[:1])
        assert trainer.vllm_generation.generate([], None, 1) == ([], [], [], [], None)
    [prompt], [completion], [candidates] = calls[0].prompts, calls[0].completions, calls[0].candidates
    likeliest = oracle.logits(trainer.model, prompt, completion).topk(3).indices.tolist()
    assert candidates == [[*dict.fromkeys([*best, token])] for best, token in zip(likeliest, completion, strict=True)]


@pytest.mark.parametrize("kind", ["GRPO", "GOLD"])
def test_answer_ends_at_eos_beside_other_stop_ids(tmp_path, kind):
    trainer = make_trainer(tmp_path, kind, models.scripted([50, 100, models.EOS]))
    with attach(trainer):
        generation = trainer.vllm_generation
        generation.generation_kwargs["stop_token_ids"] = [7]
        generation.sync_weights()
        assert generation.generate([[50]], None, 1)[1] == [[100, models.EOS]]
        generation.generation_kwargs["ignore_eos"] = True
        assert len(generation.generate([[50]], None, 1)[1][0]) == 4


def test_engine_that_was_taken_before_training_ends_with_its_weights(tmp_path):
    with attach(trainer := make_trainer(tmp_path, max_steps=1), share_weights=False) as handle:
        engine = handle.engine
        trainer.train()
        oracle.assert_matches(trainer.model, responses := probe(engine))
    oracle.assert_differs(models.tiny(), responses)


def test_dropped_handle_works_until_the_trainer_goes(tmp_path, inferred):
    swiftlite.attach(trainer := make_trainer(tmp_path, max_steps=1))
    gc.collect()
    trainer.train()
    engine = weakref.ref(inferred.pop()[0])
    del trainer
    gc.collect()
    assert engine() is None


def test_detach_restores_the_trainer(tmp_path):
    trainer = make_trainer(tmp_path, vllm_mode="server")
    before, callbacks = dict(vars(trainer)), [*trainer.callback_handler.callbacks]
    engine = (handle := attach(trainer)).engine
    attach(trainer).detach()  # it takes the place of the first
    assert (vars(trainer), trainer.callback_handler.callbacks) == (before, callbacks)
    with pytest.raises(EngineError, match="closed"):
        probe(engine)
    with pytest.raises(EngineError, match="detached"):
        probe(handle.engine)


@pytest.mark.parametrize(
    ("has_bf16", "options", "lora", "expected"),
    [
        (True, {}, None, torch.bfloat16),
        (True, {}, {"target_modules": "all-linear"}, torch.bfloat16),
        (True, {}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}, torch.float32),
        (True, {"dtype": "auto"}, None, torch.float32),
        (True, {"share_weights": True}, None, torch.float32),
        (False, {}, None, torch.float32),
    ],
)
def test_engine_computes_as_autocast_does(tmp_path, monkeypatch, has_bf16, options, lora, expected):
    monkeypatch.setattr(cpu, "has_bf16", lambda: has_bf16)
    model = models.small("qwen3_moe") if lora and "target_parameters" in lora else None
    trainer = make_trainer(tmp_path, model=model, bf16=True, peft_config=lora and LoraConfig(**lora))
    with attach(trainer, **options) as handle:
        specs = handle.engine.core.backend.layout().specs
        assert specs["model.layers.0.self_attn.q_proj.weight"].dtype == expected
        assert handle.engine.shares_weights == (expected == torch.float32)


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rollout_func": trl_rollout()}, "its rollout_func"),
        ({"generation_kwargs": {"typical_p": 0.5}}, "typical_p"),
        ({"generation_kwargs": {"logprobs": 2}}, "first of a position's logprobs"),
        ({"vllm_structured_outputs_regex": "a+"}, "vllm_structured_outputs_regex"),
    ],
)
def test_trainer_that_cannot_be_served_is_left_alone(tmp_path, settings, words):
    trainer = make_trainer(tmp_path, **settings)
    before = dict(vars(trainer))
    with pytest.raises(swiftlite.SwiftliteError, match=words):
        attach(trainer)
    assert vars(trainer) == before


def test_wrong_arguments(tmp_path, load):
    trainer, engine = make_trainer(tmp_path), load(models.tiny())
    for arguments, options, words in [
        ([models.SMOL], {}, "attach's target"),
        ([trainer, models.SMOL], {}, "InferEngine"),
        ([trainer, engine], {"dtype": "float32"}, "give dtype= to load_engine"),
        ([trainer], {"engine": engine}, "by position"),
        ([trainer], {"replay_routing": "yes"}, "replay_routing"),
        ([trainer], {"backend": "nativ"}, "no backend 'nativ'"),
        ([trainer], {"max_num_seq": 4}, "max_num_seqs"),
    ]:
        with pytest.raises(swiftlite.SwiftliteError, match=words):
            attach(*arguments, **options)
    trainer.use_vllm = True
    with pytest.raises(InvalidRequestError, match="use_vllm=True"):
        attach(trainer)


def test_reasoning_budget_is_refused_since_the_trainer_would_learn_from_forced_tokens(tmp_path):
    with pytest.raises(UnsupportedError, match="max_reasoning_tokens"):
        attach(make_trainer(tmp_path, generation_kwargs={"max_reasoning_tokens": 4}))


def test_asynchronous_trainer_is_refused():
    from trl import AsyncGRPOTrainer

    with pytest.raises(UnsupportedError, match="only through a vLLM server"):
        attach(object.__new__(AsyncGRPOTrainer))  # its constructor needs that server


def test_other_release_of_trl(tmp_path, monkeypatch, caplog):
    trainer, version = make_trainer(tmp_path), importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.21.0" if name == "trl" else version(name))
    attach(trainer).detach()
    assert "tested with trl==1.20.*, and this is 1.21.0" in caplog.text
    monkeypatch.setattr("trl.generation.vllm_generation.VLLMGeneration.generate", lambda self, messages: None)
    with pytest.raises(UnsupportedError, match="no vllm_generation that attach can serve"):
        attach(trainer)


@pytest.mark.parametrize("in_trainer", [False, True])
def test_other_targets_are_served_through_generate(tmp_path, inferred, in_trainer):
    model, prompt = models.tiny(), torch.tensor([models.random_ids(5)])
    expected = model.generate(prompt, max_new_tokens=3)
    trainer = Trainer(model, TrainingArguments(str(tmp_path), use_cpu=True))
    attach(target := trainer if in_trainer else model, tokenizer=models.smol_tokenizer())
    with attach(target, tokenizer=models.smol_tokenizer()):  # it takes the place of the first
        assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
    assert (len(inferred), "generate" in vars(model)) == (1, False)


def test_bias_under_top_k_leaves_the_importance_ratio_at_one(tmp_path):
    trainer = make_trainer(tmp_path, top_k=5, generation_kwargs={"logit_bias": {100: 8}})
    with attach(trainer):
        trainer.train()
    assert max(logged(trainer, GAP)) < oracle.TOLERANCE


@pytest.mark.parametrize("generation_kwargs", [{"do_sample": False}, {"temperature": 1.0}], ids=min)
def test_sampling_at_another_temperature_than_the_corrected_trainers_is_refused(tmp_path, generation_kwargs):
    settings = {"temperature": 0.5, "generation_kwargs": generation_kwargs}
    with pytest.raises(UnsupportedError, match="vllm_importance_sampling_correction=False"):
        attach(make_trainer(tmp_path, **settings))
    attach(make_trainer(tmp_path, vllm_importance_sampling_correction=False, **settings)).detach()


def test_second_run_has_new_noise_and_weights_that_an_evaluation_has_swapped(tmp_path):
    class Swap(TrainerCallback):
        def on_evaluate(self, *arguments, model, **options):
            model.model.norm.weight.data.neg_()

    settings = {"learning_rate": 0, "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 16}
    trainer = make_trainer(tmp_path, callbacks=[Swap()], **settings)
    with attach(trainer, share_weights=False):
        calls = record(trainer)
        trainer.train()
        trainer.train()
    first, again = calls[0], calls[len(calls) // 2]
    assert first.prompts == again.prompts
    assert first.completions != again.completions
