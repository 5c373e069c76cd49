"""One call of `generate`, as requests for an engine, and their answers as the tensor that `generate` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, RepetitionPenaltyLogitsProcessor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.modeling_outputs import BaseModelOutput

from infer_engines.errors import EngineError, InvalidRequestError, UnsupportedError
from infer_engines.protocol import InferEngine
from infer_engines.requests import InferRequest, RequestConfig
from swiftlite.integrations.generate.arguments import UnservedError, check_peft, check_steps, checked_config


@dataclass(frozen=True)
class GenerateCall:
    prompts: list[list[int]]  # without padding, one for each row of the result
    start: Tensor  # [rows, width], which the answers follow: the padded prompts, or a decoder's first token
    config: Any  # the `GenerationConfig` as transformers has settled it
    is_encoder_decoder: bool

    def run(self, engine: InferEngine) -> Any:
        self._check_fits(engine)
        requests = [InferRequest(token_ids=prompt) for prompt in self.prompts]
        try:
            responses = engine.infer(requests, self._request_config(), use_tqdm=False)
        except (InvalidRequestError, UnsupportedError) as error:
            raise UnservedError("a request that the engine refuses", str(error)) from error
        choices = [response.choices[0] for response in responses]
        if any(choice.finish_reason == "abort" for choice in choices):
            raise EngineError("the generation was aborted, and `generate` cannot return unfinished answers")
        return self._output([choice.token_ids for choice in choices])

    @property
    def _max_tokens(self) -> int:
        return int(self.config.max_length - self.start.shape[1])

    def _special_ids(self, kind: str) -> list[int]:
        ids = getattr(self.config, f"_{kind}_token_tensor")
        return [] if ids is None else ids.flatten().tolist()

    def _check_fits(self, engine: InferEngine) -> None:
        """Where it does not, an engine would give another answer and no error."""
        length = self._max_tokens + (1 if self.is_encoder_decoder else max(map(len, self.prompts)))
        if length > engine.max_model_len:
            name = "max_length" if self.config.max_new_tokens is None else "max_new_tokens"
            raise UnservedError(
                f"input_ids and {name} past its context", f"{length} tokens, and max_model_len={engine.max_model_len}"
            )
        if max([int(self.start.max()), *self._special_ids("eos")]) >= len(engine.tokenizer):
            raise UnservedError("input_ids or an eos_token_id that its tokenizer lacks")
        if self.is_encoder_decoder:
            saved = engine.generation_config
            first = saved.bos_token_id if saved.decoder_start_token_id is None else saved.decoder_start_token_id
            if self.start.tolist() != [[first]] * len(self.prompts):
                raise UnservedError("another decoder_start_token_id than its own")

    def _request_config(self) -> RequestConfig:
        """`for_rollout` takes nothing from the checkpoint, whose defaults transformers has applied already."""
        config = self.config
        min_tokens = max((config.min_length or 0) - self.start.shape[1], config.min_new_tokens or 0)
        sampling: dict[str, Any] = {"temperature": 0}
        if config.do_sample:
            sampling = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
            sampling["seed"] = int(torch.randint(2**62, (), device=self.start.device))  # where `generate` would draw
        return RequestConfig.for_rollout(
            max_tokens=self._max_tokens,
            min_tokens=min(min_tokens, self._max_tokens),
            repetition_penalty=config.repetition_penalty,
            stop_token_ids=self._special_ids("eos"),
            ignore_eos=True,
            logprobs=False,
            **sampling,
        )

    def _output(self, answers: list[list[int]]) -> Any:
        width, padding = max(map(len, answers)), self._special_ids("pad")  # with no pad id, no row ends early
        padded = [answer + padding * (width - len(answer)) for answer in answers]
        sequences = torch.cat([self.start, torch.tensor(padded, device=self.start.device)], dim=1)
        if not self.config.return_dict_in_generate:
            return sequences
        kind = GenerateEncoderDecoderOutput if self.is_encoder_decoder else GenerateDecoderOnlyOutput
        return kind(sequences=sequences)


def prepare(model: Any, given: Mapping[str, Any]) -> GenerateCall:
    """transformers settles the lengths, special tokens and mask, and hands them to us in place of its decoding loop."""
    check_peft(model)
    config = checked_config(model, given)
    input_ids = given.get("input_ids") if given.get("inputs") is None else given["inputs"]
    ours: dict[str, Any] = {"custom_generate": partial(_in_place_of_decoding, input_ids)}
    if config.cache_implementation is not None:
        ours["cache_implementation"] = None  # or a static cache would be made, and stay on the model
    if model.config.is_encoder_decoder:
        if input_ids is None or model.main_input_name != "input_ids":
            raise UnservedError("an encoder without input_ids")
        ours["encoder_outputs"] = BaseModelOutput()  # so that the encoder does not run
    call: GenerateCall = GenerationMixin.generate(model, **{**given, **ours})
    return call


def _in_place_of_decoding(
    given_ids: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    **model_kwargs: Any,
) -> GenerateCall:
    """`input_ids` and the mask are already repeated for `num_return_sequences`."""
    check_steps([*logits_processor, *stopping_criteria])
    if input_ids.dim() != 2 or not input_ids.numel():
        raise UnservedError("input_ids that are not a batch of prompts")
    mask = model_kwargs.get("attention_mask")
    if model.config.is_encoder_decoder:
        rows = given_ids.repeat_interleave(len(input_ids) // len(given_ids), dim=0)
        if mask is None and generation_config.pad_token_id in rows.unique().tolist():
            raise UnservedError("padded input_ids with no attention_mask")
        return GenerateCall(_unpadded(rows, mask, "right"), input_ids, generation_config, is_encoder_decoder=True)
    prompts = _unpadded(input_ids, mask, "left")
    if min(map(len, prompts)) < input_ids.shape[1] and any(map(_penalizes_padding, logits_processor)):
        raise UnservedError("repetition_penalty with padding", "this transformers penalises the pad token too")
    return GenerateCall(prompts, input_ids, generation_config, is_encoder_decoder=False)


def _unpadded(input_ids: Tensor, mask: Tensor | None, side: str) -> list[list[int]]:
    rows: list[list[int]] = input_ids.tolist()
    if mask is None:
        return rows
    lengths = (mask != 0).sum(-1, keepdim=True)
    plain = torch.arange(input_ids.shape[1], device=mask.device) < lengths
    if not lengths.all() or not torch.equal(mask.long(), (plain.flip(-1) if side == "left" else plain).long()):
        raise UnservedError(f"an attention_mask that hides more than padding on the {side}")
    pairs = zip(rows, lengths.flatten().tolist(), strict=True)
    return [row[-length:] if side == "left" else row[:length] for row, length in pairs]


def _penalizes_padding(processor: object) -> bool:
    return isinstance(processor, RepetitionPenaltyLogitsProcessor) and processor.prompt_ignore_length is None
