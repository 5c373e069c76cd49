"""Checks a request in full, and turns it into a job in token ids. Nothing that fails here reaches a backend."""

import copy
import logging
import secrets
import threading
import uuid
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from infer_engines import checks
from infer_engines.backends.base import Backend, GenerateJob, Job, ScoreJob
from infer_engines.engine.constraints import Constraints
from infer_engines.engine.output_processor import GenerateState, RequestState, ScoreState
from infer_engines.errors import ContextFullError, InvalidRequestError, SwiftliteError, UnsupportedError
from infer_engines.generation_config import resolve, taken_from_checkpoint
from infer_engines.images.references import check_count, has_images, listed_images, separate_images
from infer_engines.logs import Notices
from infer_engines.lora import Adapter
from infer_engines.models.spec import ModelInfo
from infer_engines.protocol import Capability
from infer_engines.requests import InferRequest, RequestConfig, as_request
from infer_engines.sampling.jobs import Decoding
from infer_engines.sampling.seeds import seed_for
from infer_engines.tokenization.chat_template import ChatTemplate, Messages, text_of
from infer_engines.tokenization.reasoning import Reasoning
from infer_engines.tokenization.tool_calls import CallFormat, can_parse_calls
from infer_engines.tokenization.vocabulary import Vocabulary

# Text is refused unread past this many characters for each token of the context. Prose has about four.
CHARACTERS_PER_TOKEN_LIMIT = 32
MIN_CHARACTER_LIMIT = 100_000


@dataclass(frozen=True)
class Prompt:
    """Until `PromptEncoder.prepare`, its images are as the request named them, and each may have just one id."""

    token_ids: tuple[int, ...]
    images: tuple[Any, ...] = ()
    text: str | None = None  # unless the ids were given
    add_special_tokens: bool = False


class PromptEncoder:
    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._tokenizer = info.tokenizer
        self._template = ChatTemplate(info.tokenizer, info.name)
        self._character_limit = max(MIN_CHARACTER_LIMIT, CHARACTERS_PER_TOKEN_LIMIT * info.max_model_len)
        self._lock = threading.Lock()
        self._own_tokenizer: Any = None

    def encode(self, request: InferRequest, *, finished: bool = False) -> Prompt:
        """With `finished`, a chat that ends in the assistant's turn gets no opening of another. Reads no file."""
        prompt = self._read(request, finished)
        self._check_ids(prompt.token_ids, None if prompt.images else ())
        if prompt.images:
            from infer_engines.images.decoding import as_it_is_now

            prompt = replace(prompt, images=tuple(map(as_it_is_now, prompt.images)))
        return prompt

    def ids_of_any_length(self, request: InferRequest) -> tuple[int, ...]:
        """Only a prompt with images must fit the context, which bounds the work of reading them."""
        return (self.prepare(self.encode(request)) if has_images(request) else self._read(request, False)).token_ids

    def ids_of_text(self, text: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        self._check_size(len(text))
        return self._tokenize(text, add_special_tokens)

    def checked_ids(self, name: str, values: object) -> tuple[int, ...]:
        checks.in_vocabulary(name, ids := checks.token_ids(name, values, self._character_limit), self._info.vocab_size)
        return ids

    def _read(self, request: InferRequest, finished: bool) -> Prompt:
        if not isinstance(request.tools, list | tuple | None):
            raise checks.refusal("tools", "a list", request.tools)
        options = request.chat_template_kwargs
        if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
            raise checks.refusal("chat_template_kwargs", "a dict of names and values", options)
        images = listed_images(request)
        if request.messages is not None:
            prompt = self._of_chat(request, images, finished)
        elif request.tools or request.chat_template_kwargs:
            raise InvalidRequestError("tools and chat_template_kwargs go to the chat template, so they need messages")
        elif request.prompt is not None:
            if not isinstance(text := request.prompt, str):
                raise checks.refusal("prompt", "a string", text)
            vision = self._info.vision
            prompt = self._of_text(vision.with_markers(text) if vision else text, images, add_special_tokens=True)
        elif isinstance(request.token_ids, set | frozenset):
            raise checks.refusal("token_ids", "a list, which has an order", request.token_ids)
        else:
            prompt = Prompt(checks.token_ids("token_ids", request.token_ids, self._character_limit), tuple(images))
        return prompt

    def prepare(self, prompt: Prompt) -> Prompt:
        """The slow part: reads the images, and gives each its ids."""
        vision = self._info.vision
        assert vision is not None
        images = vision.prepare(prompt.images, self._info.max_model_len)
        if prompt.text is None:
            token_ids = vision.expand_ids(prompt.token_ids, images)
        else:
            token_ids = self._tokenize(vision.expand_text(prompt.text, images), prompt.add_special_tokens)
        self._check_ids(token_ids, images)
        return replace(prompt, token_ids=token_ids, images=images)

    def _check_ids(self, token_ids: tuple[int, ...], images: tuple[Any, ...] | None) -> None:
        """`images` is None while they are unread."""
        if not token_ids:
            raise InvalidRequestError("the prompt is empty")
        if len(token_ids) > self._info.max_model_len:
            raise ContextFullError(
                f"the prompt has {len(token_ids)} tokens{' with its images' if images else ''}, "
                f"and the context (max_model_len) is {self._info.max_model_len}"
            )
        checks.in_vocabulary("the prompt", token_ids, self._info.vocab_size)
        if self._info.vision and images is not None:
            self._info.vision.starts(token_ids, images)

    def _of_chat(self, request: InferRequest, images: list[Any], finished: bool) -> Prompt:
        messages = checks.sized("messages", request.messages, limit=self._info.max_model_len)
        if self._info.vision:
            messages, images = separate_images(messages, images)
        text = self._template.render(self._checked(messages, bool(images)), request, finished=finished)
        # As a processor does: some of their templates leave the first token to the tokenizer.
        bos = self._tokenizer.bos_token
        lacks_bos = self._info.vision is not None and not (bos and text.startswith(bos))
        return self._of_text(text, images, add_special_tokens=lacks_bos)

    def _of_text(self, text: str, images: list[Any], *, add_special_tokens: bool) -> Prompt:
        self._check_size(len(text))
        if vision := self._info.vision:
            check_count(text.count(vision.marker), len(images), vision.marker)
        return Prompt(self._tokenize(text, add_special_tokens), tuple(images), text, add_special_tokens)

    def _tokenize(self, text: str, add_special_tokens: bool) -> tuple[int, ...]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"the prompt is not valid Unicode: {error}") from None
        if not text:
            return ()
        with self._lock:
            # A fast tokenizer keeps each call's truncation as its own state, and a trainer's threads may be using it.
            own = self._own_tokenizer
            if own is None or len(own.added_tokens_decoder) != len(self._tokenizer.added_tokens_decoder):
                own = self._own_tokenizer = copy.deepcopy(self._tokenizer)
            return tuple(own.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _check_size(self, characters: int) -> None:
        if characters > self._character_limit:
            raise InvalidRequestError(
                f"the prompt has {characters} characters, and the limit is {self._character_limit} "
                f"for a context (max_model_len) of {self._info.max_model_len} tokens"
            )

    def _checked(self, messages: Messages, has_images: bool) -> Messages:
        characters = 0
        for message in messages:
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise checks.refusal("a message", "a dict with a role and a content", message)
            characters += len(text_of(message, beside_images=has_images))
        if not characters and not has_images:
            raise InvalidRequestError("the prompt is empty: no message has any text")
        self._check_size(characters)
        return messages


class InputProcessor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._info = backend.info
        self._prompts = PromptEncoder(backend.info)
        self._vocabulary = Vocabulary(backend.info.tokenizer)
        self._reasoning = Reasoning(backend.info.tokenizer, self._vocabulary)
        self._constraints = Constraints(backend.info, self._reasoning)
        self._notices = Notices()

    @property
    def prompt_encoder(self) -> PromptEncoder:
        return self._prompts

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    def require(self, capability: Capability, option: str) -> None:
        if capability not in self._backend.capabilities:
            refusal = f"the {self._backend.name} backend does not support {option} for {self._info.name}"
            reason = self._backend.lacking.get(capability)
            if capability is Capability.IMAGES and self._info.vision is None:
                reason = self._info.why_no_vision
            raise UnsupportedError(": ".join(filter(None, [refusal, reason])))

    def generation(
        self,
        given: object,
        config: object,
        adapter: Adapter | None,
        position: int = 0,
        *,
        streaming: bool = False,
        on_event_loop: bool = False,
    ) -> RequestState:
        """A grammar may take seconds to compile, so `on_event_loop` leaves that to the request's `prepare`."""
        request, config = as_request(given), RequestConfig() if config is None else config
        try:
            if not isinstance(config, RequestConfig):
                raise checks.refusal("config", "a RequestConfig", config)
            checks.in_vocabulary("stop_token_ids", config.stop_token_ids, self._info.vocab_size)
            if config.logit_bias:
                checks.in_vocabulary("logit_bias", config.logit_bias, self._info.vocab_size)
            prompt = self._encode(request)
            make_job = partial(self._generate_job, config, decoding := self._decoding(config), adapter, position)
            job = make_job(replace(prompt, images=()), compiles=not on_event_loop)
            tokenizer = self._info.tokenizer
            source, calls = (request.chat_template_kwargs or {}).get("chat_template"), None
            if request.tools and can_parse_calls(tokenizer, source):
                calls = CallFormat(tokenizer, request.tools, source)
        except SwiftliteError as error:
            error.request_id = request.request_id
            raise
        is_open = request.messages is None or bool((request.chat_template_kwargs or {}).get("continue_final_message"))
        continues_text = is_open and not self._info.is_encoder_decoder
        state = self.of_job(_id_of(request), job, continues_text=continues_text, streaming=streaming, calls=calls)
        if prompt.images:
            state.prepare = lambda: make_job(self._prompts.prepare(prompt))
        elif on_event_loop and decoding.constrained_by:
            state.prepare = partial(make_job, prompt)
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
            reasoning=self._reasoning,
            continues_text=continues_text,
            streaming=streaming,
            calls=calls,
        )

    def scoring(
        self, given: object, start: int, temperature: float, adapter: Adapter | None, top_logprobs: int | None = None
    ) -> ScoreState:
        if top_logprobs:
            self.require(Capability.SCORE_TOP_LOGPROBS, "top_logprobs in score")
        is_ids = not isinstance(given, InferRequest | str | dict)
        request = as_request({"token_ids": given} if is_ids else given)
        prompt = self._encode(request, finished=True)

        def make_job(prompt: Prompt, start: int) -> ScoreJob:
            if start > (length := len(prompt.token_ids)):
                raise InvalidRequestError(f"start={start} is past the end of a sequence of {length} tokens")
            job = ScoreJob(
                prompt.token_ids, start, temperature, top_logprobs or 0, adapter=adapter, images=prompt.images
            )
            self._backend.check(job)
            return job

        vocabulary = None if top_logprobs is None else self._vocabulary
        if not prompt.images:
            return ScoreState(_id_of(request), make_job(prompt, start), vocabulary)
        state = ScoreState(_id_of(request), make_job(replace(prompt, images=()), 1), vocabulary)
        state.prepare = lambda: make_job(self._prompts.prepare(prompt), start)
        return state

    def _encode(self, request: InferRequest, *, finished: bool = False) -> Prompt:
        if has_images(request):
            self.require(Capability.IMAGES, "images")
        return self._prompts.encode(request, finished=finished)

    def _generate_job(
        self,
        config: RequestConfig,
        decoding: Decoding,
        adapter: Adapter | None,
        position: int,
        prompt: Prompt,
        *,
        compiles: bool = True,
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
        if written := config.written:
            self._check_can_resume(job, written)
            job, token_ids = replace(job, written=written), token_ids[:-written]
        if compiles and (constraint := self._constraints.of(decoding, token_ids)):
            job = replace(job, constraint=constraint)
        if (budget := decoding.max_reasoning_tokens) is not None:
            job = replace(job, thought=self._reasoning.follow(token_ids, budget))
        self._backend.check(job)
        return job

    def _check_can_resume(self, job: GenerateJob, written: int) -> None:
        if written >= len(job.token_ids):
            raise InvalidRequestError(f"an answer of {written} ids leaves no prompt in {len(job.token_ids)} ids")
        if obstacle := why_not_resumable(job.decoding, self._backend.capabilities, self._info.is_encoder_decoder):
            raise UnsupportedError(f"with {obstacle}, an answer cannot resume from its ids")

    def _decoding(self, config: RequestConfig) -> Decoding:
        decoding = resolve(config, self._info.generation_config, self._info.tokenizer)
        if taken := taken_from_checkpoint(config, decoding):
            self._notices.log(f"From the checkpoint's generation config: {', '.join(taken)}", logging.INFO)
        if config.seed is not None:
            self.require(Capability.SEED, "seed")
        if decoding.num_beams > 1:
            self.require(Capability.BEAM_SEARCH, "num_beams")
        if decoding.logit_bias:
            self.require(Capability.LOGIT_BIAS, "logit_bias")
        if decoding.constrained_by:
            self.require(Capability.CONSTRAINTS, decoding.constrained_by)
        if decoding.max_reasoning_tokens is not None:
            self.require(Capability.REASONING_BUDGET, "max_reasoning_tokens")
            if decoding.num_beams > 1:
                raise UnsupportedError("beam search cannot use max_reasoning_tokens: set num_beams=1")
        if decoding.return_sampling_mask:
            self.require(Capability.SAMPLING_MASK, "return_sampling_mask")
        if decoding.return_routed_experts:
            self.require(Capability.ROUTED_EXPERTS, "return_routed_experts")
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


def why_not_resumable(decoding: Decoding, capabilities: Container[Capability], is_encoder_decoder: bool) -> str | None:
    """What would take the answer so far for a part of the prompt."""
    if is_encoder_decoder:
        return "an encoder-decoder model"
    if decoding.num_beams > 1:
        return "num_beams"
    if decoding.extras:
        return f"the checkpoint's {next(iter(decoding.extras))}"
    # A backend has a budget only if it runs our sampler, which is what reads `GenerateJob.written`.
    if Capability.REASONING_BUDGET in capabilities:
        return None
    penalties = (name for name in ("presence_penalty", "frequency_penalty") if getattr(decoding, name))
    setting = decoding.constrained_by or next(penalties, None)
    return setting and f"{setting} on this backend"


def _id_of(request: InferRequest) -> str:
    return f"req-{uuid.uuid4().hex}" if request.request_id is None else request.request_id
