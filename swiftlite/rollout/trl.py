"""A `rollout_func` for TRL's `GRPOTrainer`."""

import weakref
from collections.abc import Callable
from typing import Any

from infer_engines import checks
from infer_engines.errors import EngineError, UnsupportedError
from infer_engines.prompts import text_of
from infer_engines.protocol import Capability, InferEngine
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig
from infer_engines.weights.modules import unwrap
from infer_engines.weights.sources import gather_weights
from swiftlite.rollout.settings import config_for_step, reseeded

ADAPTER = AdapterRequest("policy")

_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# `generation_kwargs` may be in transformers' spelling or in vLLM's.
_FIELDS = {
    **{name: name for name in (*_SAME_NAMES, "presence_penalty", "frequency_penalty")},
    **{name: name for name in ("max_tokens", "min_tokens", "stop", "stop_token_ids")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
}
_WITHOUT_EFFECT = {"pad_token_id", "bos_token_id", "use_cache", "cache_implementation"}


def trl_rollout(engine: InferEngine | None = None) -> Callable[[list[Any], Any], dict[str, Any]]:
    """Sends the trainer's weights whenever its step has changed, then samples with the trainer's settings.

    With no engine it starts one on the trainer's model, which sleeps while the trainer works.
    """
    if not isinstance(engine, InferEngine | None):
        raise checks.refusal("engine", "an InferEngine or None", engine)
    return _Hook(engine)


class _Hook:
    def __init__(self, engine: InferEngine | None) -> None:
        self._engine = engine
        self._owns_engine = engine is None
        self._trainer: Callable[[], object] = lambda: None  # a weak reference, since the trainer holds us
        self._synced: object = None
        self._adapter: AdapterRequest | None = None
        self._calls = 0  # in this step

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt for its group. The engine finds the repeats and reads them once."""
        config = _config_of(trainer)
        requests = [InferRequest(token_ids=ids) for ids in _prompt_ids(prompts, trainer)]
        engine = self._synced_engine(trainer)
        self._calls += 1
        config = reseeded(config_for_step(config, trainer.state.global_step), self._calls)
        sleeps = self._owns_engine and Capability.SLEEP in engine.capabilities
        if sleeps:
            engine.wake_up()
        responses = engine.infer(requests, config, adapter_request=self._adapter, use_tqdm=False)
        if sleeps:
            engine.sleep()
        choices = [response.choices[0] for response in responses]
        if any(choice.finish_reason == "abort" for choice in choices):
            raise EngineError("the rollout was aborted, and TRL would train on its unfinished answers")
        return {
            "prompt_ids": [response.prompt_token_ids for response in responses],
            "completion_ids": [choice.token_ids for choice in choices],
            "logprobs": [choice.token_logprobs for choice in choices],
        }

    def _synced_engine(self, trainer: Any) -> InferEngine:
        model, step = trainer.model_wrapped, trainer.state.global_step
        is_new_trainer = self._trainer() is not trainer
        if self._engine is None or (is_new_trainer and self._owns_engine):
            self._engine = load_engine(model, tokenizer=trainer.processing_class)
        engine = self._engine
        # Loading the best checkpoint at the end changes the weights and not the step, and others may update the engine.
        if not is_new_trainer and self._synced == (step, trainer.is_in_train, engine.weight_version):
            return engine
        if is_new_trainer:
            self._adapter = self._start_adapter_route(engine, model, step)
        elif self._adapter:
            engine.update_weights(model, adapter=ADAPTER.name, version=step)
        if not self._adapter:
            engine.update_weights(model, version=step)
        self._trainer, self._synced, self._calls = weakref.ref(trainer), (step, trainer.is_in_train, step), 0
        return engine

    @staticmethod
    def _start_adapter_route(engine: InferEngine, model: Any, step: int) -> AdapterRequest | None:
        """For a PEFT model: the base once, and from then on the adapter alone, which no rounding can lose."""
        if not hasattr(unwrap(model), "peft_config") or Capability.ADAPTERS not in engine.capabilities:
            return None
        if engine.shares_weights and not engine.update_weights(model, version=step).bytes:
            return None  # it runs the trainer's own LoRA layers
        engine.update_weights(gather_weights(model, part="base"), version=step)
        try:
            engine.update_weights(model, adapter=ADAPTER.name, version=step)
        except UnsupportedError:  # LoRA on fused experts, which can only be folded
            return None
        return ADAPTER


def _config_of(trainer: Any) -> RequestConfig:
    settings = {name: getattr(trainer, name) for name in _SAME_NAMES}
    settings |= {"max_tokens": trainer.max_completion_length, "stop_token_ids": trainer.eos_token_ids}
    given = dict(trainer.args.generation_kwargs or {})
    samples = given.pop("do_sample", True)
    for name, value in given.items():
        if name in _FIELDS:
            settings[_FIELDS[name]] = [value] if name == "eos_token_id" and isinstance(value, int) else value
        elif name not in _WITHOUT_EFFECT:
            raise UnsupportedError(f"trl_rollout cannot apply generation_kwargs[{name!r}]")
    if not samples:
        settings["temperature"] = 0
    # The trainer's own ids end an answer, since those are the ones that it counts as not truncated.
    return RequestConfig.for_rollout(**settings, ignore_eos=True, seed=trainer.args.seed)


def _prompt_ids(prompts: list[Any], trainer: Any) -> list[list[int]]:
    """By the trainer's tokenizer and template, which may not be the engine's."""
    tokenizer = trainer.processing_class
    if trainer.tools or getattr(trainer, "environment_factories", None):
        raise UnsupportedError("trl_rollout does not run the trainer's tools or environments: see run_episodes")
    if hasattr(tokenizer, "tokenizer"):
        raise UnsupportedError("trl_rollout takes text only: give the trainer a tokenizer as its processing_class")
    if isinstance(prompts[0], str):
        return list(tokenizer(prompts)["input_ids"])
    for message in (message for chat in prompts for message in chat):
        text_of(message)  # refuses an image, which a template could pass over
    options = {"chat_template": trainer.chat_template, "add_generation_prompt": True, **trainer.chat_template_kwargs}
    return list(tokenizer.apply_chat_template(prompts, return_dict=True, **options)["input_ids"])
