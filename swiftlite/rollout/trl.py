"""A `rollout_func` for TRL's `GRPOTrainer`."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from infer_engines import checks
from infer_engines.errors import UnsupportedError
from infer_engines.images.references import images_of, map_images
from infer_engines.patching import patches
from infer_engines.protocol import InferEngine, is_engine
from infer_engines.requests import InferRequest
from infer_engines.tokenization.chat_template import text_of
from swiftlite.rollout.trainer_sync import TrainerSync
from swiftlite.rollout.trl_sampling import StepSeeds, as_the_trainer_sees, request_config, sample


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
        self._seeds = StepSeeds()

    def follow_trainer(self, trainer: Any) -> None:
        self._sync.follow(trainer)

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt for its group. The engine finds the repeats and reads them once."""
        config = request_config(trainer, trainer.eos_token_ids, trainer.args.generation_kwargs or {})
        requests = _requests(prompts, trainer)
        with self._sync.current(trainer) as engine:
            responses = sample(engine, requests, self._seeds.next(config, trainer, engine))
        choices = [response.choices[0] for response in responses]
        return {
            "prompt_ids": [response.prompt_token_ids for response in responses],
            "completion_ids": [choice.token_ids for choice in choices],
            "logprobs": [choice.token_logprobs for choice in choices],
        }


def _requests(prompts: list[Any], trainer: Any) -> list[InferRequest]:
    """By the trainer's tokenizer and template, which may not be the engine's."""
    tokenizer = trainer.processing_class
    if trainer.tools or getattr(trainer, "environment_factories", None):
        raise UnsupportedError("trl_rollout does not run the trainer's tools or environments: use swiftlite.attach")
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

    request = map_images(InferRequest(prepare_multimodal_messages(chat)), partial(as_the_trainer_sees, processor))
    [token_ids] = processor.apply_chat_template([request.messages], tokenize=True, return_tensors=None, **options)
    return InferRequest(token_ids=token_ids, images=images_of(request))
