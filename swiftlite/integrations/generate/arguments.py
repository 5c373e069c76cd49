"""What a call of `generate` may ask for. These are allow-lists, so that nothing unknown is ever dropped."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from infer_engines.weights.trees import home_of

_ARGUMENTS = {
    *("inputs", "input_ids", "attention_mask", "generation_config", "synced_gpus"),
    "labels",  # from Seq2SeqTrainer. `generate` never forwards them
    "tokenizer",  # it acts only through fields that are not served
}
_SERVED_FIELDS = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_return_sequences"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "return_dict_in_generate"),
}
# They change no token, or do so only in beam search, which is not served.
_FIELDS_WITHOUT_EFFECT = {
    *("use_cache", "max_cache_len", "prefill_chunk_size", "compile_config", "disable_compile"),
    *("early_stopping", "length_penalty", "renormalize_logits", "transformers_version", "_from_model_config"),
}
_EXACT_CACHES = ("dynamic", "static", "offloaded", "offloaded_static")
_STEPS = {
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper", "LogitNormalization"),
    *("RepetitionPenaltyLogitsProcessor", "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"),
    *("SuppressTokensLogitsProcessor", "MaxLengthCriteria", "EosTokenCriteria"),
}


class UnservedError(Exception):
    """The engine cannot give what `generate` would. `cause` names the argument, and is the same at each such call."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail


def by_name(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = inspect.signature(GenerationMixin.generate).bind(None, *args, **kwargs).arguments
    del given["self"]
    return {**given.pop("kwargs", {}), **given}


def checked_config(model: Any, given: Mapping[str, Any]) -> Any:
    """The call's `GenerationConfig`, under transformers' own precedence."""
    fields = vars(GenerationConfig())  # transformers ignores any other entry of a generation config
    if unserved := [name for name, value in given.items() if name not in fields and not _serves_argument(name, value)]:
        raise UnservedError(", ".join(unserved))
    overrides = {name: value for name, value in given.items() if name in fields}
    config, _ = model._prepare_generation_config(given.get("generation_config"), **overrides)  # noqa: SLF001
    if unserved := [name for name in fields if not _serves_field(model, config, name)]:
        raise UnservedError(", ".join(unserved))
    return config


def check_peft(model: Any) -> None:
    """PEFT takes its own arguments out of a call, and applies them by changing the model for as long as it lasts."""
    if home_of(model.prepare_inputs_for_generation).startswith("peft."):
        raise UnservedError("a prompt-learning adapter")
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if home_of(getattr(hook, "func", None)).startswith("peft."):
                raise UnservedError(" and ".join(hook.keywords) or "a hook of PEFT's")


def check_steps(steps: Iterable[object]) -> None:
    """A model's class may add logits processors and stopping criteria that no argument asks for."""
    for step in steps:
        if type(step).__name__ not in _STEPS:
            raise UnservedError(f"the model's {type(step).__name__}")


def _serves_argument(name: str, value: object) -> bool:
    is_all_text = name == "mm_token_type_ids" and isinstance(value, Tensor) and not value.any()
    return name in _ARGUMENTS or _is_empty(value) or is_all_text


def _serves_field(model: Any, config: Any, name: str) -> bool:
    value = getattr(config, name)
    if name in _SERVED_FIELDS or name in _FIELDS_WITHOUT_EFFECT or _is_empty(value) or value is False:
        return True
    if name == "cache_implementation":
        return value in _EXACT_CACHES
    if name == "suppress_tokens":  # TRL suppresses the placeholders, which an engine never samples
        return {*value} <= {getattr(model.config, f"{media}_token_id", None) for media in ("image", "video")}
    return bool(value == config._get_default_generation_params().get(name))  # noqa: SLF001


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)
