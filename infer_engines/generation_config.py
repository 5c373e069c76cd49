"""Settles a `RequestConfig` against the checkpoint's defaults, and translates the result for transformers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.requests import CONSTRAINTS, RequestConfig
from infer_engines.sampling.jobs import Decoding

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedTokenizerBase

# Our fields that a checkpoint may set, by its names for them.
_CHECKPOINT_NAMES = {
    "max_tokens": "max_new_tokens",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "length_penalty": "length_penalty",
}

_OFF = {
    **dict.fromkeys(("temperature", "top_k", "min_p", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("top_p", "repetition_penalty", "num_beams"), 1),
}

# A checkpoint's fields that change the tokens and that `RequestConfig` lacks, each with the value that turns it off.
_SAMPLING_FILTERS: dict[str, Any] = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": None}
_OTHER_FILTERS: dict[str, Any] = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "constraints": None,
    "diversity_penalty": 0.0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1.0,
    "max_time": None,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "penalty_alpha": 0.0,
    "sequence_bias": None,
    "suppress_tokens": None,
    "token_healing": False,
    "watermarking_config": None,
}
_BEAM_OPTIONS: dict[str, Any] = {"early_stopping": False, "renormalize_logits": False}

SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p")

_GREEDY_BELOW = 1e-5  # a temperature, as in vLLM
_NO_LENGTH_LIMIT = 10**9  # a tokenizer that knows no limit reports 1e30


def resolve(config: RequestConfig, checkpoint: GenerationConfig | None, tokenizer: PreTrainedTokenizerBase) -> Decoding:
    saved = _saved_fields(checkpoint)
    merged = _fill_from_checkpoint(config, saved)
    temperature, num_beams = merged.temperature or 0.0, merged.num_beams or 1
    _check_all_take_effect(config, num_beams)
    if config.return_sampling_mask and not (temperature and _filters_given(merged)):
        raise InvalidRequestError(
            "return_sampling_mask needs a temperature above 0 and top_k, top_p or min_p. Without them each token's "
            "mask would be the whole vocabulary, so leave it out and normalise over all ids"
        )

    switches = _OTHER_FILTERS | (_SAMPLING_FILTERS if temperature else {}) | (_BEAM_OPTIONS if num_beams > 1 else {})
    extras = {name: saved[name] for name, off in switches.items() if saved.get(name, off) not in (off, [])}
    eos_ids = [*_as_list(saved.get("eos_token_id")), *_as_list(tokenizer.eos_token_id)]
    pad_ids = [*_as_list(saved.get("pad_token_id")), *_as_list(tokenizer.pad_token_id), *eos_ids, 0]
    min_tokens = saved.get("min_new_tokens") if config.min_tokens is None else config.min_tokens
    return Decoding(
        max_tokens=merged.max_tokens,
        min_tokens=min_tokens or 0,
        max_length=saved.get("max_length") if merged.max_tokens is None else None,
        min_length=saved.get("min_length", 0) if min_tokens is None else 0,
        temperature=temperature,
        # Every filter keeps the greedy choice, and greedy logprobs are those of T = 1.
        top_k=max(merged.top_k or 0, 0) if temperature else 0,
        top_p=(merged.top_p or 1.0) if temperature else 1.0,
        min_p=(merged.min_p or 0.0) if temperature else 0.0,
        repetition_penalty=merged.repetition_penalty or 1.0,
        presence_penalty=merged.presence_penalty or 0.0,
        frequency_penalty=merged.frequency_penalty or 0.0,
        logit_bias=config.logit_bias or {},
        **{name: getattr(config, name) for name in CONSTRAINTS},
        n=config.n,
        stop=tuple(merged.stop or ()),
        stop_token_ids=tuple(dict.fromkeys([*([] if config.ignore_eos else eos_ids), *config.stop_token_ids])),
        skip_special_tokens=config.skip_special_tokens,
        include_stop_str_in_output=config.include_stop_str_in_output,
        split_reasoning=config.split_reasoning,
        max_reasoning_tokens=config.max_reasoning_tokens,
        logprobs_mode=config.logprobs_mode if config.logprobs else None,
        top_logprobs=config.top_logprobs or 0,
        return_sampling_mask=config.return_sampling_mask,
        return_routed_experts=config.return_routed_experts,
        num_beams=num_beams,
        length_penalty=1.0 if merged.length_penalty is None or num_beams == 1 else merged.length_penalty,
        pad_token_id=next(token_id for token_id in pad_ids if token_id >= 0),
        extras=extras if config.takes_checkpoint_filters else {},
    )


def taken_from_checkpoint(config: RequestConfig, decoding: Decoding) -> list[str]:
    """The settings in effect that reshape the distribution, and that the caller did not give."""
    in_effect = {name: getattr(decoding, name) for name in _OFF if getattr(config, name) is None}
    if decoding.temperature == 1 and _asks_for_samples(config, decoding.num_beams):
        in_effect.pop("temperature", None)
    return [f"{name}={value}" for name, value in (in_effect | dict(decoding.extras)).items() if value != _OFF.get(name)]


def amounts_to_greedy(temperature: float | None, top_k: int | None) -> bool:
    """Checkpoints such as Qwen2-VL's and Qwen2.5-VL's set `do_sample`, and then leave no choice."""
    return top_k == 1 or (temperature is not None and temperature < _GREEDY_BELOW)


def _filters_given(config: RequestConfig) -> list[str]:
    return [name for name in ("top_k", "top_p", "min_p") if getattr(config, name) not in (None, -1, _OFF[name])]


def _asks_for_samples(config: RequestConfig, num_beams: int) -> bool:
    if config.temperature is not None:
        return config.temperature > 0
    has_choice = num_beams == 1 and config.top_k != 1
    return has_choice and bool(config.n > 1 or config.always_samples or _filters_given(config))


def _check_all_take_effect(config: RequestConfig, num_beams: int) -> None:
    if num_beams > 1 and config.n > num_beams:
        raise InvalidRequestError(
            f"n={config.n} is more than num_beams={num_beams}: raise num_beams, or set it to 1 to draw samples"
        )
    if num_beams > 1 and (filters := _filters_given(config)):
        raise InvalidRequestError(f"{filters[0]} filters samples, and beam search draws none: drop it or num_beams")
    if num_beams == 1 and config.length_penalty not in (None, 1.0):
        raise InvalidRequestError("length_penalty ranks beams, so it needs num_beams above 1")
    unasked_modes = ["raw"] if config.takes_checkpoint_filters else ["raw", "temperature"]  # that of `for_rollout`
    if not config.logprobs and config.logprobs_mode not in unasked_modes:
        raise InvalidRequestError(f"logprobs_mode={config.logprobs_mode!r} needs logprobs=True")


def _saved_fields(checkpoint: GenerationConfig | None) -> dict[str, Any]:
    """What the checkpoint itself sets. Before version 5, transformers fills the rest with defaults like top_k=50."""
    if checkpoint is None:
        return {}
    unset = vars(type(checkpoint)())
    return {name: value for name, value in vars(checkpoint).items() if value not in (None, unset.get(name))}


def _fill_from_checkpoint(config: RequestConfig, saved: Mapping[str, Any]) -> RequestConfig:
    """The caller's choice between beams and samples turns the checkpoint's other choice off."""
    num_beams = config.num_beams
    if num_beams is None and config.temperature is None and not (config.always_samples or _filters_given(config)):
        num_beams = saved.get("num_beams")
    samples = _asks_for_samples(config, num_beams or 1)
    if samples and amounts_to_greedy(saved.get("temperature"), saved.get("top_k")):
        saved = {name: value for name, value in saved.items() if name not in SAMPLING_FIELDS}

    filled = {ours: saved.get(theirs) for ours, theirs in _CHECKPOINT_NAMES.items() if getattr(config, ours) is None}
    filled["num_beams"] = num_beams
    if filled.get("max_tokens") and config.min_tokens:
        filled["max_tokens"] = max(config.min_tokens, saved["max_new_tokens"])
    if config.temperature is None and (samples or (saved.get("do_sample") and (config.num_beams or 1) == 1)):
        filled["temperature"] = saved.get("temperature", 1.0)
    if config.stop is None and config.takes_checkpoint_filters:
        filled["stop"] = saved.get("stop_strings")
    try:
        return replace(config, **filled)  # type: ignore[arg-type]
    except InvalidRequestError as error:
        raise InvalidRequestError(f"in the checkpoint's generation config, {error}") from None


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else list(token_ids or ())


def check_can_override(decoding: Decoding, checkpoint: GenerationConfig | None) -> None:
    """Some fields are off only when they are `None`, and `generate` refills those from the model's own config."""
    switches = _OTHER_FILTERS | ({} if decoding.greedy else _SAMPLING_FILTERS) | {"stop_strings": None}
    wanted = {*decoding.extras, *(["stop_strings"] if decoding.stop else [])}
    for name, value in _saved_fields(checkpoint).items():
        if value != [] and switches.get(name, "") is None and name not in wanted and "suppress" not in name:
            raise UnsupportedError(
                f"a GenerationConfig cannot turn the checkpoint's {name} off: set model.generation_config.{name} = None"
            )


def to_generation_config(decoding: Decoding, checkpoint: GenerationConfig | None, context: int) -> GenerationConfig:
    """`generate` refills every `None` from the model's own config, so what is off must be set off."""
    from transformers import GenerationConfig

    for name in ("presence_penalty", "frequency_penalty", "return_sampling_mask", "return_routed_experts"):
        if getattr(decoding, name):
            raise UnsupportedError(f"transformers' GenerationConfig has no {name}")
    if decoding.max_reasoning_tokens is not None:
        raise UnsupportedError("transformers' GenerationConfig has no max_reasoning_tokens")
    if decoding.constrained_by:
        raise UnsupportedError(f"transformers' GenerationConfig has no {decoding.constrained_by}")
    saved = _saved_fields(checkpoint)
    fields: dict[str, Any] = {
        "do_sample": False,
        "num_beams": decoding.num_beams,
        "num_return_sequences": decoding.n,
        "repetition_penalty": decoding.repetition_penalty,
        "temperature": 1.0,
        "top_p": 1.0,
        "eos_token_id": list(decoding.stop_token_ids),
        "pad_token_id": decoding.pad_token_id,
        "bos_token_id": saved.get("bos_token_id"),
        "decoder_start_token_id": saved.get("decoder_start_token_id"),
        "stop_strings": list(decoding.stop) or None,
        "length_penalty": decoding.length_penalty,
    }
    if decoding.max_tokens is not None:
        fields["max_new_tokens"] = decoding.max_tokens
    elif (max_length := decoding.max_length or context) < _NO_LENGTH_LIMIT:
        fields["max_length"] = max_length
    if decoding.min_length:
        fields["min_length"] = decoding.min_length
    elif decoding.min_tokens or saved.keys() & {"min_length", "min_new_tokens"}:
        fields["min_new_tokens"] = decoding.min_tokens
    if not decoding.greedy:
        fields |= {name: getattr(decoding, name) for name in SAMPLING_FIELDS}
        fields["do_sample"] = True
    elif decoding.n > decoding.num_beams:
        fields |= {"do_sample": True, "top_k": 1}  # transformers refuses to repeat a greedy answer
    if decoding.logprobs_mode is not None:
        fields["output_scores" if decoding.logprobs_mode == "sampled" else "output_logits"] = True
        fields["return_dict_in_generate"] = True
    for name, off in (_OTHER_FILTERS | _SAMPLING_FILTERS).items():
        if name in saved:
            fields[name] = [] if name.endswith("suppress_tokens") else off
    fields |= decoding.extras
    if decoding.logit_bias:
        fields["sequence_bias"] = _sequence_bias(decoding)
    return GenerationConfig(**fields)


def _sequence_bias(decoding: Decoding) -> dict[tuple[int, ...], float]:
    """The checkpoint's and the request's together. As a list of pairs, it could not have the id 0."""
    saved = decoding.extras.get("sequence_bias", ())
    biases = {tuple(ids): bias for ids, bias in (saved.items() if isinstance(saved, Mapping) else saved)}
    return biases | {(token_id,): bias + biases.get((token_id,), 0) for token_id, bias in decoding.logit_bias.items()}
