"""Checks a request in full, and turns it into a job. Nothing that fails here reaches a backend."""

import logging
import secrets
import uuid
from dataclasses import replace
from functools import partial

from infer_engines import checks
from infer_engines.backends.base import Backend, GenerateJob, Job, ScoreJob
from infer_engines.engine.output_processor import GenerateState, RequestState, ScoreState
from infer_engines.engine.prompts import Prompt, PromptEncoder
from infer_engines.errors import ContextFullError, InvalidRequestError, SwiftliteError, UnsupportedError
from infer_engines.generation_config import resolve, taken_from_checkpoint
from infer_engines.images.references import has_images
from infer_engines.logs import Notices
from infer_engines.lora import Adapter
from infer_engines.protocol import Capability
from infer_engines.requests import InferRequest, RequestConfig, as_request
from infer_engines.sampling.jobs import Decoding
from infer_engines.sampling.seeds import seed_for
from infer_engines.tokenization.tool_calls import CallFormat, can_parse_calls
from infer_engines.tokenization.vocabulary import Vocabulary


class InputProcessor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._info = backend.info
        self._prompts = PromptEncoder(backend.info)
        self._vocabulary = Vocabulary(backend.info.tokenizer)
        self._notices = Notices()

    def require(self, capability: Capability, option: str) -> None:
        if capability not in self._backend.capabilities:
            refusal = f"the {self._backend.name} backend does not support {option} for {self._info.name}"
            reason = self._backend.lacking.get(capability)
            if capability is Capability.IMAGES and self._info.vision is None:
                reason = self._info.why_no_vision
            raise UnsupportedError(": ".join(filter(None, [refusal, reason])))

    def generation(
        self, given: object, config: object, adapter: Adapter | None, position: int = 0, *, streaming: bool = False
    ) -> RequestState:
        request = as_request(given)
        try:
            config = self._checked(RequestConfig() if config is None else config)
            prompt = self._encode(request)
            make_job = partial(self._generate_job, config, self._decoding(config), adapter, position)
            job = make_job(replace(prompt, images=()))
            tokenizer = self._info.tokenizer
            calls = CallFormat(tokenizer, request.tools) if request.tools and can_parse_calls(tokenizer) else None
        except SwiftliteError as error:
            error.request_id = request.request_id
            raise
        continues_text = request.messages is None and not self._info.is_encoder_decoder
        state = self.of_job(_id_of(request), job, continues_text=continues_text, streaming=streaming, calls=calls)
        if prompt.images:
            state.prepare = lambda: make_job(self._prompts.prepare(prompt))
        return state

    def of_job(
        self,
        request_id: str,
        job: Job,
        *,
        continues_text: bool,
        streaming: bool = False,
        calls: CallFormat | None = None,
    ) -> RequestState:
        """For a job that has been checked."""
        if isinstance(job, ScoreJob):
            return ScoreState(request_id, job)
        assert isinstance(job, GenerateJob)
        return GenerateState(
            request_id,
            job,
            model=self._info.name,
            vocabulary=self._vocabulary,
            continues_text=continues_text,
            streaming=streaming,
            calls=calls,
        )

    def scoring(self, given: object, start: int, temperature: float, adapter: Adapter | None) -> ScoreState:
        is_ids = not isinstance(given, InferRequest | str | dict)
        request = as_request({"token_ids": given} if is_ids else given)
        prompt = self._encode(request, finished=True)

        def make_job(prompt: Prompt, start: int) -> ScoreJob:
            if start > (length := len(prompt.token_ids)):
                raise InvalidRequestError(f"start={start} is past the end of a sequence of {length} tokens")
            job = ScoreJob(prompt.token_ids, start, temperature, adapter=adapter, images=prompt.images)
            self._backend.check(job)
            return job

        if not prompt.images:
            return ScoreState(_id_of(request), make_job(prompt, start))
        state = ScoreState(_id_of(request), make_job(replace(prompt, images=()), 1))
        state.prepare = lambda: make_job(self._prompts.prepare(prompt), start)
        return state

    def _encode(self, request: InferRequest, *, finished: bool = False) -> Prompt:
        if has_images(request):
            self.require(Capability.IMAGES, "images")
        return self._prompts.encode(request, finished=finished)

    def _checked(self, config: object) -> RequestConfig:
        if not isinstance(config, RequestConfig):
            raise checks.refusal("config", "a RequestConfig", config)
        checks.in_vocabulary("stop_token_ids", config.stop_token_ids, self._info.vocab_size)
        return config

    def _generate_job(
        self, config: RequestConfig, decoding: Decoding, adapter: Adapter | None, position: int, prompt: Prompt
    ) -> GenerateJob:
        token_ids = prompt.token_ids
        used = 1 if self._info.is_encoder_decoder else len(token_ids)  # a decoder starts from one token of its own
        room = self._info.max_model_len - used
        if room < max(config.min_tokens or 0, 1):
            raise ContextFullError(
                f"the prompt has {used} tokens, and the context (max_model_len) of {self._info.max_model_len} "
                f"leaves no room for {f'min_tokens={config.min_tokens}' if room else 'an answer'}"
            )
        max_tokens = decoding.max_tokens or room
        if decoding.max_length is not None:
            max_tokens = max(decoding.max_length - used, config.min_tokens or 0)
            if max_tokens < 1:
                raise InvalidRequestError(
                    f"the prompt has {used} tokens, and the checkpoint's max_length is {decoding.max_length}: "
                    "set max_tokens"
                )
        max_tokens = min(max_tokens, room)
        min_tokens = min(max(decoding.min_tokens, decoding.min_length - used), max_tokens)
        seed = secrets.randbits(64) if config.seed is None else seed_for(config.seed, position)
        job = GenerateJob(token_ids, decoding, max_tokens, min_tokens, seed, adapter=adapter, images=prompt.images)
        self._backend.check(job)
        return job

    def _decoding(self, config: RequestConfig) -> Decoding:
        decoding = resolve(config, self._info.generation_config, self._info.tokenizer)
        self._report_defaults(config, decoding)
        if config.seed is not None:
            self.require(Capability.SEED, "seed")
        if decoding.num_beams > 1:
            self.require(Capability.BEAM_SEARCH, "num_beams")
        if mode := decoding.logprobs_mode:
            self.require(Capability(f"logprobs_{mode}"), f"logprobs_mode={mode!r}")
        stop_ids = list(decoding.stop_token_ids)
        if decoding.skip_special_tokens:
            # A special token is not in the text, so a stop string that spells one could never match there.
            special = self._vocabulary.special_id_of
            stop_ids += [special[stop] for stop in decoding.stop if stop in special]
            for stop in decoding.stop:
                if stop not in special and any(token in stop for token in special):
                    raise InvalidRequestError(
                        f"the stop string {stop!r} has a special token in it, so it needs skip_special_tokens=False"
                    )
        vocabulary = range(self._info.vocab_size)
        return replace(
            decoding,
            stop_token_ids=tuple(token_id for token_id in stop_ids if token_id in vocabulary),
            pad_token_id=decoding.pad_token_id if decoding.pad_token_id in vocabulary else 0,
        )

    def _report_defaults(self, config: RequestConfig, decoding: Decoding) -> None:
        if taken := taken_from_checkpoint(config, decoding):
            self._notices.log(f"From the checkpoint's generation config: {', '.join(taken)}", logging.INFO)
        if config.temperature is None and decoding.greedy and decoding.n > decoding.num_beams:
            self._notices.log("No temperature is set, so decoding is greedy and all n samples are equal.")


def _id_of(request: InferRequest) -> str:
    return f"req-{uuid.uuid4().hex}" if request.request_id is None else request.request_id
