"""The calls and keywords that all of ms-swift's engines share, on one of our engines."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from infer_engines import checks, protocol, requests
from infer_engines.engine.progress import Progress
from infer_engines.errors import InvalidRequestError
from infer_engines.protocol import Stream, SyncReport, WeightSource
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest, LogprobsMode
from infer_engines.sampling.seeds import hashed_seed, seed_for
from swiftlite.compat.refusals import refusal, refuse_if_set, without
from swiftlite.compat.requests import InferRequest, RequestConfig, checked_request, engine_config
from swiftlite.compat.responses import ChatCompletionResponse, ChatCompletionStreamResponse, Converter, Metric
from swiftlite.compat.template import Template, checked_template
from swiftlite.templates.images import warn_of_resizing
from swiftlite.templates.prompting import Prompting
from swiftlite.templates.saved_arguments import SavedArguments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ONLY_TEXT = "the engines only generate text"
_LACKING = {
    "hub_token": "set HF_TOKEN",
    "revision": "download that revision and pass its folder",
    "num_labels": _ONLY_TEXT,
}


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
        self._engine, template, self._adapter = _load(model, backend, options)
        self._processor = template.processor
        self.template = template

    def __setattr__(self, name: str, value: object) -> None:
        """Scripts set an engine's attributes to change what it does, and here most would do nothing."""
        if name == "template":
            value = checked_template(value, self.processor, self.tokenizer)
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
        return self._processor

    def load_weights(self, state_dict: WeightSource) -> SyncReport:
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
        adapter = adapter_request or self._adapter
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
        adapter = adapter_request or self._adapter
        if given.stream:
            return _chunks_async(self._engine.stream_async(request, config, adapter_request=adapter), converter)
        return converter.response(await self._engine.infer_async(request, config, adapter_request=adapter))

    def _calls(self, infer_requests: Iterable[object], given: RequestConfig) -> list[_Call]:
        config = replace(
            self.template.prompting.config(engine_config(given)),
            max_tokens=given.max_tokens or sys.maxsize,  # ms-swift fills the context, whatever the checkpoint says
            skip_special_tokens=False,  # so that a stop string may have one in it
            logprobs_mode=self._logprobs_mode,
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


def _load(
    model: Any, backend: str, given: Mapping[str, Any]
) -> tuple[protocol.InferEngine, Template, AdapterRequest | None]:
    """Options that are not ms-swift's shared ones go to `load_engine`, which refuses those that it does not know."""
    options = without(given, _LACKING)
    _check_model(model, options)
    adapter = _adapter(options.pop("adapters", ()), options.pop("adapter_names", ()))
    template, template_type = options.pop("template", None), options.pop("template_type", None)
    if template is None:
        prompting = _saved_prompting([adapter and adapter.path, model], template_type)
    else:
        refuse_if_set(given, dict.fromkeys(("template_type", "tokenizer"), "template= has its own"))
        options["tokenizer"] = checked_template(template).processor
    if "torch_dtype" in options:
        refuse_if_set(given, {"dtype": "torch_dtype is given too"})
        options["dtype"] = options.pop("torch_dtype")

    engine = load_engine(model, backend, **options)
    try:
        if adapter:
            engine.infer([], adapter_request=adapter)  # reads it, so that a wrong one fails here
        if vision := engine.vision:
            warn_of_resizing({})
        return engine, template or Template.of(vision.processor if vision else engine.tokenizer, prompting), adapter
    except BaseException:
        engine.close()
        raise


def _check_model(model: Any, options: dict[str, Any]) -> None:
    """Takes out the options that describe the model, which are accepted when they say what is so anyway."""
    is_place = isinstance(model, str | os.PathLike)
    if (task_type := options.pop("task_type", "causal_lm")) != "causal_lm":
        raise refusal(f"task_type={task_type!r}", _ONLY_TEXT)
    if not options.pop("reranker_use_activation", True):
        raise refusal("reranker_use_activation", _ONLY_TEXT)
    if not options.pop("use_hf", True) and is_place and not Path(model).is_dir():
        raise refusal("use_hf=False", "ids are the Hugging Face Hub's, so download the model and pass its folder")
    if (model_type := options.pop("model_type", None)) is not None:
        actual = _saved_model_type(model) if is_place else model.config.model_type
        if model_type != actual:
            raise refusal(f"model_type={model_type!r}", f"the model's config decides, and it says {actual!r}")


def _saved_model_type(model: object) -> object:
    from transformers import PretrainedConfig

    from infer_engines.models.loading import place_of, reading_model

    with reading_model(place := place_of(model)):
        return PretrainedConfig.get_config_dict(place)[0].get("model_type")


def _adapter(paths: Any, names: Any) -> AdapterRequest | None:
    paths, names = ([value] if isinstance(value, str | os.PathLike) else list(value) for value in (paths, names))
    if len(paths) > 1:
        raise refusal("several adapters", "give one, or choose among several with each call's adapter_request")
    if len(names) > len(paths):
        raise InvalidRequestError(f"there are more adapter_names than adapters: {names}")
    return AdapterRequest(names[0] if names else "default", paths[0]) if paths else None


def _saved_prompting(places: Sequence[object], template_type: str | None) -> Prompting:
    """A model that ms-swift has trained is prompted as it was then. An adapter's arguments come before its base's."""
    saved = SavedArguments.find(*(Path(place) for place in places if isinstance(place, str | os.PathLike)))
    if saved:
        saved.check(is_adapter=saved.path.with_name("adapter_config.json").is_file())
    fields = saved.prompting() if saved else {}
    fields["template"] = template_type or fields.get("template")
    return Prompting(**fields)
