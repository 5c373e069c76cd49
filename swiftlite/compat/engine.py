"""The calls and keywords that all of ms-swift's engines share, on one of our engines."""

from __future__ import annotations

import itertools
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from infer_engines import checks, protocol, requests
from infer_engines.engine.progress import Progress
from infer_engines.images.references import has_images
from infer_engines.protocol import Stream, SyncReport, WeightSource
from infer_engines.requests import AdapterRequest, LogprobsMode
from infer_engines.sampling.seeds import hashed_seed, seed_for
from swiftlite.compat.loading import load
from swiftlite.compat.refusals import refusal
from swiftlite.compat.requests import InferRequest, RequestConfig, checked_request, engine_config
from swiftlite.compat.responses import ChatCompletionResponse, ChatCompletionStreamResponse, Converter, Metric
from swiftlite.compat.template import checked_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class InferEngine:
    """The base of the engines. A subclass turns its own keywords into the options of a backend."""

    def __init__(
        self,
        model: Any,
        backend: str,
        options: Mapping[str, Any],
        *,
        logprobs_mode: LogprobsMode = "raw",
        seed: int | None = None,
    ) -> None:
        self._seed = requests.RequestConfig(seed=seed).seed
        self._unseeded_calls = itertools.count()
        self._logprobs_mode = logprobs_mode
        self._loaded = load(model, backend, options)
        self._engine, self.template = self._loaded.engine, self._loaded.template

    def __setattr__(self, name: str, value: object) -> None:
        """Scripts set an engine's attributes to change what it does, and here most would do nothing."""
        if name == "template":
            value = checked_template(value, self.processor, self.tokenizer)
            vision = self._engine.vision
            if vision and value.max_pixels not in (None, vision.resizing.max_pixels or 0):
                raise refusal("another max_pixels on a running engine", "give the template to its constructor")
        elif not name.startswith("_") and type(self).__module__.startswith(f"{__package__}."):  # not a user's class
            raise refusal(f"setting engine.{name}", "only engine.template can be set")
        super().__setattr__(name, value)

    @property
    def engine(self) -> protocol.InferEngine:
        return self._engine

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._engine.tokenizer

    @property
    def processor(self) -> Any:
        return self._loaded.template.processor

    def load_weights(self, state_dict: WeightSource) -> SyncReport:
        if self._loaded.is_quantised:
            raise refusal("load_weights here", "args.json has the model quantised, so make a new engine")
        return self._engine.update_weights(state_dict)

    def infer(
        self,
        infer_requests: Iterable[InferRequest | Mapping[str, Any]],
        request_config: RequestConfig | None = None,
        metrics: Sequence[Metric] | None = None,
        *,
        use_tqdm: bool | None = None,
        adapter_request: AdapterRequest | None = None,
    ) -> list[Any]:
        """A response for each request, or with `stream=True` an iterator of chunks. All run at once either way."""
        given = RequestConfig() if request_config is None else request_config
        calls = self._calls(checks.many("infer_requests", infer_requests), given)
        adapter = self._loaded.adapter_for(adapter_request, with_images=any(has_images(call.request) for call in calls))
        if given.stream:
            return self._streams(calls, adapter, metrics or (), bool(use_tqdm))
        prompts, configs = [call.request for call in calls], [call.config for call in calls]
        answered = self._engine.infer(prompts, configs, adapter_request=adapter, use_tqdm=use_tqdm)
        responses = [call.converter.response(response) for call, response in zip(calls, answered, strict=True)]
        for metric, response in itertools.product(metrics or (), responses):
            metric.update(response)
        return responses

    async def infer_async(
        self,
        infer_request: InferRequest | Mapping[str, Any],
        request_config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
        pre_infer_hook: None = None,
    ) -> ChatCompletionResponse | AsyncIterator[ChatCompletionStreamResponse]:
        if pre_infer_hook is not None:
            raise refusal("pre_infer_hook", "it works on arguments that only ms-swift's engines have")
        given = RequestConfig() if request_config is None else request_config
        [(request, config, converter)] = self._calls([infer_request], given)
        adapter = self._loaded.adapter_for(adapter_request, with_images=has_images(request))
        if given.stream:
            return _chunks_async(self._engine.stream_async(request, config, adapter_request=adapter), converter)
        return converter.response(await self._engine.infer_async(request, config, adapter_request=adapter))

    def _calls(self, infer_requests: Iterable[object], given: RequestConfig) -> list[_Call]:
        config = replace(
            self.template.prompting.config(engine_config(given)),
            max_tokens=given.max_tokens or sys.maxsize,  # ms-swift fills the context, whatever the checkpoint says
            skip_special_tokens=False,  # so that a stop string may have one in it
            logprobs_mode=self._logprobs_mode if given.logprobs else "raw",
        )
        seed = config.seed
        if seed is None and self._seed is not None:
            seed = hashed_seed(f"call {next(self._unseeded_calls)} of {self._seed}")
        return [
            _Call(
                self.template.engine_request(request),
                config if seed is None else replace(config, seed=seed_for(seed, position)),  # streamed or not
                Converter(self.template, request, given),
            )
            for position, request in enumerate(map(checked_request, infer_requests))
        ]

    def _streams(
        self, calls: Sequence[_Call], adapter: AdapterRequest | None, metrics: Sequence[Metric], use_tqdm: bool
    ) -> list[Iterator[ChatCompletionStreamResponse]]:
        with ExitStack() as on_error:
            streams = [
                on_error.enter_context(closing(self._engine.stream(request, config, adapter_request=adapter)))
                for request, config, _ in calls
            ]
            on_error.pop_all()
        progress, totals = Progress(use_tqdm, len(calls)), list[int]()

        def chunks(stream: Stream, converter: Converter) -> Iterator[ChatCompletionStreamResponse]:
            with closing(stream):
                for chunk in map(converter.chunk, stream):
                    if chunk.usage is not None:
                        totals.append(chunk.usage.completion_tokens)
                        progress.advance(1, lambda: sum(totals))
                        for metric in metrics:
                            metric.update(chunk)
                    yield chunk

        return [chunks(stream, call.converter) for stream, call in zip(streams, calls, strict=True)]


class _Call(NamedTuple):
    request: requests.InferRequest
    config: requests.RequestConfig
    converter: Converter


async def _chunks_async(stream: Stream, converter: Converter) -> AsyncIterator[ChatCompletionStreamResponse]:
    with closing(stream):
        async for chunk in stream:
            yield converter.chunk(chunk)
