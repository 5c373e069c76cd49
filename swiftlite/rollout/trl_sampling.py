"""Samples with a TRL trainer's settings, for `trl_rollout` and for `attach`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from infer_engines.errors import EngineError, UnsupportedError
from infer_engines.protocol import Capability, InferEngine
from infer_engines.requests import MAX_BIAS, InferRequest, RequestConfig
from infer_engines.responses import InferResponse
from swiftlite.rollout.inputs import config_for_step, reseeded

SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# `generation_kwargs` may be in transformers' spelling or in vLLM's.
_FIELDS = {
    **{name: name for name in (*SAMPLING_SETTINGS, "presence_penalty", "frequency_penalty")},
    **{name: name for name in ("max_tokens", "min_tokens", "stop", "seed", "logit_bias", "skip_special_tokens")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_WITHOUT_EFFECT = {
    *("pad_token_id", "bos_token_id", "use_cache", "cache_implementation", "cache_config"),
    *("disable_compile", "compile_config", "detokenize", "include_stop_str_in_output"),
}
_OFF_AT_ONE = {"n", "num_beams", "num_return_sequences", "typical_p"}


def request_config(settings: Any, eos_token_ids: Sequence[int], generation_kwargs: Mapping[str, Any]) -> RequestConfig:
    """`settings` has the attributes that a trainer and its `vllm_generation` have in common."""
    fields = {name: getattr(settings, name) for name in SAMPLING_SETTINGS}
    fields["max_tokens"] = settings.max_completion_length
    given = dict(generation_kwargs)
    samples, suppressed = given.pop("do_sample", True), given.pop("suppress_tokens", None)
    eos = given.pop("eos_token_id", eos_token_ids) or ()
    if given.pop("ignore_eos", False) and "stop_token_ids" in given:  # otherwise TRL gives vLLM the EOS ids as those
        eos = ()
    stop_token_ids = [*([eos] if isinstance(eos, int) else eos), *(given.pop("stop_token_ids", None) or ())]
    for name, value in given.items():
        if name in _FIELDS:
            fields[_FIELDS[name]] = value
        elif not (value is None or name in _WITHOUT_EFFECT or (name in _OFF_AT_ONE and value == 1)):
            raise UnsupportedError(f"the engine cannot apply generation_kwargs[{name!r}]: leave it out")
    if not samples:
        fields["temperature"] = 0
    if suppressed:
        fields["logit_bias"] = {**(fields.get("logit_bias") or {}), **dict.fromkeys(suppressed, -MAX_BIAS)}
    # The trainer's own ids end an answer, since those are the ones that it counts as not truncated.
    return RequestConfig.for_rollout(**fields, stop_token_ids=stop_token_ids, ignore_eos=True)


class StepSeeds:
    """Evaluation is counted apart, so that a run which is resumed after one samples as if it had not stopped."""

    def __init__(self) -> None:
        self._calls: Counter[bool] = Counter()  # in this step, for training and for evaluation
        self._step = 0
        self._restarts = 0  # further calls of `train` from step 0, which must not repeat the first one's noise

    def next(self, config: RequestConfig, trainer: Any, engine: InferEngine) -> RequestConfig:
        step, training = trainer.state.global_step, trainer.model.training
        if step != self._step:
            self._step, self._calls, self._restarts = step, Counter(), self._restarts + (step == 0)
        self._calls[training] += 1
        if config.seed is None and Capability.SEED in engine.capabilities:
            config = replace(config, seed=trainer.args.seed)
        if self._restarts:
            config = reseeded(config, self._restarts)
        return reseeded(config_for_step(config, step), training, self._calls[training])


def sample(engine: InferEngine, requests: list[InferRequest], config: RequestConfig) -> list[InferResponse]:
    responses = engine.infer(requests, config, use_tqdm=False)
    if any(response.choices[0].finish_reason == "abort" for response in responses):
        raise EngineError("the rollout was aborted, and TRL would train on its unfinished answers")
    return responses


def as_the_trainer_sees(processor: Any, reference: Any) -> Any:
    """TRL makes its own pixel inputs, and a processor may not turn an image, or put it on white, as we would."""
    import numpy as np
    from PIL import Image

    images = processor.image_processor
    convert = getattr(images, "process_image", None) or getattr(images, "_process_image", None)
    if convert is None:
        return Image.fromarray(np.asarray(images.fetch_images(reference).convert("RGB")))
    channels_first = np.asarray(convert(images.fetch_images(reference), do_convert_rgb=True))
    return Image.fromarray(channels_first.transpose(1, 2, 0))
