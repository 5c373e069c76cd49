"""What a TRL trainer holds in place of its `VLLMGeneration`."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from infer_engines.engine.engine import Engine
from infer_engines.errors import UnsupportedError
from infer_engines.logs import Notices
from infer_engines.protocol import Capability, InferEngine
from infer_engines.requests import MAX_BIAS, InferRequest, RequestConfig
from infer_engines.responses import Choice, InferResponse, top_pairs
from swiftlite.integrations.trl.routing import RoutingReplay
from swiftlite.rollout.trainer_sync import TrainerSync
from swiftlite.rollout.trl_sampling import StepSeeds, as_the_trainer_sees, request_config, sample

Rows = list[list[Any]]


class EngineGeneration:
    """Its sampling settings are attributes with TRL's names, which a callback may change between calls."""

    def __init__(
        self, trainer: Any, sync: TrainerSync, *, logprobs: int | None, corrects: bool, routing: RoutingReplay | None
    ) -> None:
        args = trainer.args
        self.temperature, self.top_p, self.top_k = args.temperature, args.top_p, args.top_k
        self.min_p = getattr(args, "min_p", None)
        self.repetition_penalty = getattr(args, "repetition_penalty", None)
        self.max_completion_length = args.max_completion_length
        self.generation_kwargs = dict(getattr(args, "generation_kwargs", None) or {})
        self.logprobs = self.generation_kwargs.pop("logprobs", logprobs)  # how many of the likeliest, as in vLLM
        self._corrects = corrects  # GRPO compares our logprobs with its own
        self.undo = contextlib.ExitStack()  # all that `attach` has done to the trainer
        self._trainer, self._sync, self._routing = trainer, sync, routing
        self._eos_token_ids = _eos_token_ids(trainer)
        self._seeds, self._notices = StepSeeds(), Notices()
        self._rollout: contextlib.ExitStack | None = None
        self._engine: InferEngine | None = None  # from a rollout's first turn to its end
        self._model_config = SimpleNamespace(max_model_len=None)
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=self._model_config))  # for the tool loop
        self._config()  # refuses a setting before training starts

    def sync_weights(self) -> None:
        self._sync.update(self._trainer)

    @contextlib.contextmanager
    def rollout(self) -> Iterator[contextlib.ExitStack]:
        """Around the turns of a tool loop, between which the engine stays awake and keeps its prefix cache."""
        if self._rollout is not None:
            yield self._rollout
            return
        try:
            with contextlib.ExitStack() as self._rollout:
                yield self._rollout
        finally:
            self._rollout = self._engine = None

    def generate(
        self,
        prompts: list[list[int]],
        images: list[list[Any] | None] | None,
        num_generations: int,
        profiler: Any = None,
    ) -> tuple[Rows, Rows, Rows | None, Rows | None, Rows | None]:
        """One answer a prompt: prompt ids, completion ids, logprobs, the ids of those, and sampling masks.

        It sends no weights, because in a tool loop the ranks make different numbers of calls.
        """
        requests = _requests(prompts, images, self._trainer.processing_class)
        with self.rollout() as rollout, profiler or contextlib.nullcontext():
            engine = self._engine = self._engine or _enter(rollout, self._sync)
            self._model_config.max_model_len = getattr(engine, "max_model_len", None)
            config = self._config_for(engine)
            responses = self._sample(engine, requests, config)
        if self._routing:
            self._routing.note(responses)
        choices = [response.choices[0] for response in responses]
        completions = [choice.token_ids for choice in choices]
        masks = [choice.sampling_mask or [] for choice in choices] if config.return_sampling_mask else None
        if self.logprobs is None:
            return prompts, completions, None, None, masks
        candidates = [_candidates(choice, self.logprobs) for choice in choices]
        logprobs = [[[*position.values()] for position in row] for row in candidates]
        return prompts, completions, logprobs, [[[*position] for position in row] for row in candidates], masks

    def _config(self) -> RequestConfig:
        config = request_config(self, self._eos_token_ids, self.generation_kwargs)
        if self._corrects and (config.temperature or 1) != (trainers := self._trainer.args.temperature):
            raise UnsupportedError(
                f"the trainer computes its logprobs at temperature {trainers} and would sample at "
                f"{config.temperature}, so the importance correction would shrink its loss to nothing: "
                "set only the trainer's temperature, or set vllm_importance_sampling_correction=False"
            )
        return config

    def _config_for(self, engine: InferEngine) -> RequestConfig:
        config = self._seeds.next(self._config(), self._trainer, engine)
        config = replace(config, return_routed_experts=self._routing is not None)
        if self.logprobs is None:
            config = replace(config, logprobs=False, logprobs_mode="raw")
        elif self.logprobs:
            config = replace(config, top_logprobs=self.logprobs)
        # The trainer lists the image token there, since a sampled one would have no features.
        if image_tokens := self._trainer.generation_kwargs.get("suppress_tokens"):
            if Capability.LOGIT_BIAS in engine.capabilities:
                biases = {**dict.fromkeys(image_tokens, -MAX_BIAS), **(config.logit_bias or {})}
                config = replace(config, logit_bias=biases)
            else:
                self._notices.log("This backend has no logit_bias, so it may sample an image token, which TRL refuses.")
        if self._corrects and _trainer_can_renormalise(config):
            if Capability.SAMPLING_MASK in engine.capabilities:
                return replace(config, return_sampling_mask=True, logprobs_mode="sampled")
            self._notices.log("This backend has no sampling masks, so logprobs are over the whole vocabulary.")
        return config

    def _sample(self, engine: InferEngine, requests: list[InferRequest], config: RequestConfig) -> list[InferResponse]:
        try:
            return sample(engine, requests, config)
        except UnsupportedError:
            if config.logprobs_mode != "temperature":
                raise
        # A backend such as vLLM has only the logprobs after every filter, which are those that TRL gets from it.
        responses = sample(engine, requests, replace(config, logprobs_mode="sampled"))
        if not (self._corrects and (_is_filtered(config) or _has_penalty(config))):
            return responses
        try:
            responses = _scored(engine, requests, responses, config)
        except UnsupportedError as error:
            raise UnsupportedError(
                "this backend has no logprobs that the importance correction can use under these filters or penalties: "
                "sample with top_k and no penalty, or set vllm_importance_sampling_correction=False"
            ) from error
        self._notices.log("Under these filters or penalties, this backend's logprobs take a further forward pass.")
        return responses


def _enter(rollout: contextlib.ExitStack, sync: TrainerSync) -> InferEngine:
    engine = rollout.enter_context(sync.awake())
    if isinstance(engine, Engine):
        rollout.enter_context(engine.core.constant_weights())
    return engine


def _eos_token_ids(trainer: Any) -> list[int]:
    """GOLD and IW-OPD have no list of their own, and leave it to vLLM to stop at the model's and the tokenizer's."""
    if hasattr(trainer, "eos_token_ids"):
        return list(trainer.eos_token_ids)
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    declared = trainer.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return [token_id for token_id in ids if token_id is not None]


def _trainer_can_renormalise(config: RequestConfig) -> bool:
    """Only `top_k` bounds the size of a mask, and a penalty changes the logprobs inside one."""
    return bool(config.temperature) and (config.top_k or 0) > 0 and not _has_penalty(config)


def _is_filtered(config: RequestConfig) -> bool:
    return (config.top_k or 0) > 0 or config.top_p != 1 or bool(config.min_p)


def _has_penalty(config: RequestConfig) -> bool:
    """Or a bias, unless it only bans an id."""
    is_biased = any(bias > -MAX_BIAS for bias in (config.logit_bias or {}).values())
    return is_biased or config.repetition_penalty != 1 or bool(config.presence_penalty or config.frequency_penalty)


def _requests(prompts: list[list[int]], images: list[list[Any] | None] | None, processor: Any) -> list[InferRequest]:
    """The prompts of a group are neighbours, and their images are converted once."""
    requests: list[InferRequest] = []
    for (token_ids, own), repeats in itertools.groupby(zip(prompts, images or [None] * len(prompts), strict=True)):
        request = InferRequest(token_ids=token_ids, images=[as_the_trainer_sees(processor, each) for each in own or ()])
        requests += [request for _ in repeats]
    return requests


def _scored(
    engine: InferEngine, requests: list[InferRequest], responses: list[InferResponse], config: RequestConfig
) -> list[InferResponse]:
    """With logprobs over the whole vocabulary."""
    sequences = [
        replace(request, token_ids=response.prompt_token_ids + response.choices[0].token_ids)
        for request, response in zip(requests, responses, strict=True)
    ]
    starts = [len(response.prompt_token_ids) for response in responses]
    scores = engine.score(sequences, start=starts, temperature=config.temperature or 1.0)
    return [
        replace(response, choices=[replace(response.choices[0], token_logprobs=logprobs)])
        for response, logprobs in zip(responses, scores, strict=True)
    ]


def _candidates(choice: Choice, count: int) -> list[dict[int, float]]:
    """At each position, the logprobs of the `count` likeliest ids and of the sampled one, likeliest first."""
    if not count:
        return [
            {token_id: logprob} for token_id, logprob in zip(choice.token_ids, choice.token_logprobs or (), strict=True)
        ]
    assert choice.logprobs is not None
    positions = zip(top_pairs(choice.logprobs), choice.token_ids, choice.token_logprobs or (), strict=True)
    return [dict([*top, (token_id, logprob)]) for top, token_id, logprob in positions]
