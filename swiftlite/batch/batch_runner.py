"""Runs a dataset through an engine, and gives a record for each row in order."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from infer_engines.errors import EngineError, InvalidRequestError, SwiftliteError, UnsupportedError
from infer_engines.protocol import Capability, InferEngine
from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig
from infer_engines.responses import InferResponse
from infer_engines.sampling.seeds import seed_for
from swiftlite.batch.results import Record, answer_record, error_record
from swiftlite.batch.thoughts import ThoughtFinder
from swiftlite.data.dataset import Dataset
from swiftlite.data.examples import Example
from swiftlite.templates.prompting import Prompting

_ROW_FAULTS = (InvalidRequestError, UnsupportedError)
_PLACEHOLDER = InferRequest([])  # fails at once. It keeps a bad row's place, within the engine's bound on memory

_Outcomes = Generator[tuple[Example, InferResponse | SwiftliteError], None, None]


@dataclass(frozen=True)
class BatchRunner:
    engine: InferEngine
    config: RequestConfig
    prompting: Prompting
    adapter: AdapterRequest | None = None
    weight_version: int | None = None  # that every answer must come from, where others can update the engine
    records_ids: bool = False

    def check(self) -> None:
        """Raises what would fail every row, which is no row's fault: a setting, the adapter, a broken engine."""
        request = self.prompting.request([{"role": "user", "content": "Hi"}])
        config = replace(self.prompting.config(self.config), max_tokens=1, min_tokens=0)
        self.engine.infer([request], config, adapter_request=self.adapter, use_tqdm=False)

    def records(self, dataset: Dataset, start: int = 0) -> Generator[Record, None, None]:
        self.check()
        if not dataset.has_text_rows:
            self._check_images()
        while start < dataset.size:
            with contextlib.closing(self._outcomes_from(dataset, start)) as outcomes:
                for example, outcome in outcomes:
                    if isinstance(outcome, EngineError):
                        break
                    yield self._record(start, example, outcome)
                    start += 1
                else:
                    return
            # An engine's error is blamed on the row only if it recurs alone, and the engine still works.
            [(example, outcome)] = self._outcomes(iter([example]), start, start + 1)
            if isinstance(outcome, EngineError):
                self.check()
            yield self._record(start, example, outcome)
            start += 1

    def config_for(self, number: int, own: Mapping[str, Any] | None = None) -> RequestConfig:
        """Of a row or a chat's turn. Its seed depends on its number alone, so it is the same wherever a job starts."""
        config = self.prompting.config(replace(self.config, **own) if own else self.config)
        if config.seed is None or "seed" in (own or {}):
            return config
        return replace(config, seed=seed_for(config.seed, number))

    def check_versions(self, versions: Iterable[int]) -> None:
        if self.weight_version is not None and (others := set(versions) - {self.weight_version}):
            raise EngineError(
                f"the server's weights went from version {self.weight_version} to {max(others)} during the job, "
                "and its results would mix the two"
            )

    def _check_images(self) -> None:
        from PIL import Image

        image = Image.new("RGB", (256, 256))  # Qwen3-VL's processor would enlarge a smaller one, and its template not
        request = self.prompting.request([{"role": "user", "content": "Hi"}], images=[image])
        if Capability.IMAGES not in self.engine.capabilities:
            self.engine.infer([request], use_tqdm=False)  # for the engine's own reason

    def _outcomes_from(self, dataset: Dataset, start: int) -> _Outcomes:
        examples = dataset.starting_at(start)
        for end in (*dataset.chunk_ends, dataset.size):
            if end > start:  # the last chunk is read to its end, where a file that has changed is noticed
                chunk = examples if end == dataset.size else itertools.islice(examples, end - start)
                yield from self._outcomes(chunk, start, end)
                start = end

    def _outcomes(self, examples: Iterator[Example], start: int, end: int) -> _Outcomes:
        rows = ((example, *self._request(number, example)) for number, example in enumerate(examples, start))
        to_send, to_configure, to_pair = itertools.tee(rows, 3)
        requests = (request if isinstance(request, InferRequest) else _PLACEHOLDER for _, request, _ in to_send)
        responses = self.engine.infer_iter(
            _SizedRequests(requests, end - start),
            (config for _, _, config in to_configure),
            adapter_request=self.adapter,
            return_exceptions=True,
        )
        with contextlib.closing(responses):
            for response, (example, request, _) in zip(responses, to_pair, strict=True):
                yield example, request if isinstance(request, SwiftliteError) else response

    def _request(self, number: int, example: Example) -> tuple[InferRequest | SwiftliteError, RequestConfig]:
        config = self.config_for(number)
        if example.problem:
            return InvalidRequestError(example.problem), config
        messages = example.images.messages if example.images else example.messages
        images = example.images.listed if example.images else ()
        try:
            request = self.prompting.request(messages, example.tools, example.template_options, images)
            return request, self.config_for(number, example.settings) if example.settings else config
        except _ROW_FAULTS as error:
            return error, config

    def _record(self, row: int, example: Example, outcome: InferResponse | SwiftliteError) -> Record:
        if isinstance(outcome, (*_ROW_FAULTS, EngineError)):
            return error_record(row, example, outcome)
        if isinstance(outcome, SwiftliteError):
            raise outcome
        if any(choice.finish_reason == "abort" for choice in outcome.choices):
            raise EngineError(f"row {row} was aborted")
        self.check_versions(version for choice in outcome.choices for version in choice.weight_versions)
        return answer_record(row, example, outcome, self.prompting, self._thoughts, ids=self.records_ids)

    @cached_property
    def _thoughts(self) -> ThoughtFinder | None:
        return None if self.config.split_reasoning else ThoughtFinder(self.engine.tokenizer)


@dataclass(frozen=True)
class _SizedRequests:
    """With a length, the engine's progress bar can show the time left."""

    requests: Iterator[InferRequest]
    length: int

    def __iter__(self) -> Iterator[InferRequest]:
        return self.requests

    def __len__(self) -> int:
        return self.length
