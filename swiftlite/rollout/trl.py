"""A `rollout_func` for TRL's `GRPOTrainer`."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from infer_engines import checks
from infer_engines.errors import EngineError, UnsupportedError
from infer_engines.images.references import images_of, map_images
from infer_engines.patching import patches
from infer_engines.protocol import InferEngine, is_engine
from infer_engines.requests import InferRequest, RequestConfig
from infer_engines.tokenization.chat_template import text_of
from swiftlite.rollout.inputs import config_for_step, reseeded
from swiftlite.rollout.trainer_sync import TrainerSync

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
    if engine is not None and not is_engine(engine):
        raise checks.refusal("engine", "an InferEngine or None", engine)
    if engine is not None:
        patches.apply("trl-rollout-func-trainer")
    return _RolloutFunc(engine)


class _RolloutFunc:
    def __init__(self, engine: InferEngine | None) -> None:
        self._sync = TrainerSync(engine)
        self._calls: Counter[bool] = Counter()  # in this step, for training and for evaluation
        self._step = 0

    def follow_trainer(self, trainer: Any) -> None:
        self._sync.follow(trainer)

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt for its group. The engine finds the repeats and reads them once."""
        config = self._seeded(_config_of(trainer), trainer)
        requests = _requests(prompts, trainer)
        with self._sync.current(trainer) as engine:
            responses = engine.infer(requests, config, use_tqdm=False)
        choices = [response.choices[0] for response in responses]
        if any(choice.finish_reason == "abort" for choice in choices):
            raise EngineError("the rollout was aborted, and TRL would train on its unfinished answers")
        return {
            "prompt_ids": [response.prompt_token_ids for response in responses],
            "completion_ids": [choice.token_ids for choice in choices],
            "logprobs": [choice.token_logprobs for choice in choices],
        }

    def _seeded(self, config: RequestConfig, trainer: Any) -> RequestConfig:
        """Evaluation is counted apart, so that a run which is resumed after one samples as if it had not stopped."""
        step, training = trainer.state.global_step, trainer.model.training
        if step != self._step:
            self._step, self._calls = step, Counter()
        self._calls[training] += 1
        return reseeded(config_for_step(config, step), training, self._calls[training])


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


def _requests(prompts: list[Any], trainer: Any) -> list[InferRequest]:
    """By the trainer's tokenizer and template, which may not be the engine's."""
    tokenizer = trainer.processing_class
    if trainer.tools or getattr(trainer, "environment_factories", None):
        raise UnsupportedError("trl_rollout does not run the trainer's tools or environments: see run_episodes")
    if isinstance(prompts[0], str):
        return [InferRequest(token_ids=ids) for ids in tokenizer(text=prompts, return_tensors=None)["input_ids"]]
    options = {"chat_template": trainer.chat_template, "add_generation_prompt": True, **trainer.chat_template_kwargs}
    if hasattr(tokenizer, "image_processor"):
        groups = [(chat, len([*repeats])) for chat, repeats in itertools.groupby(prompts)]
        return [request for chat, count in groups for request in [_with_images(tokenizer, chat, options)] * count]
    for message in (message for chat in prompts for message in chat):
        text_of(message)  # refuses an image, which a template could pass over
    encoded = tokenizer.apply_chat_template(prompts, return_dict=True, **options)
    return [InferRequest(token_ids=ids) for ids in encoded["input_ids"]]


def _with_images(processor: Any, chat: list[Any], options: dict[str, Any]) -> InferRequest:
    from trl.data_utils import prepare_multimodal_messages

    request = map_images(InferRequest(prepare_multimodal_messages(chat)), partial(_as_the_trainer_sees, processor))
    [token_ids] = processor.apply_chat_template([request.messages], tokenize=True, return_tensors=None, **options)
    return InferRequest(token_ids=token_ids, images=images_of(request))


def _as_the_trainer_sees(processor: Any, reference: Any) -> Any:
    """TRL makes its own pixel inputs, and a processor may not turn an image, or put it on white, as we would."""
    import numpy as np
    from PIL import Image

    images = processor.image_processor
    convert = getattr(images, "process_image", None) or getattr(images, "_process_image", None)
    if convert is None:
        return Image.fromarray(np.asarray(images.fetch_images(reference).convert("RGB")))
    channels_first = np.asarray(convert(images.fetch_images(reference), do_convert_rgb=True))
    return Image.fromarray(channels_first.transpose(1, 2, 0))
