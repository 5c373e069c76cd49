"""`evaluate`: generate for a dataset and score the answers, or score a result file."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.generation_config import amounts_to_greedy
from infer_engines.images.access import AllowedMedia
from infer_engines.protocol import InferEngine, is_engine
from infer_engines.requests import AdapterRequest, RequestConfig
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.batch.results import read_records
from swiftlite.data.dataset import ONLY_FOR_TEXT, ONLY_FOR_THE_HUB, Dataset
from swiftlite.data.questions import PromptTemplate
from swiftlite.data.reading import Reading
from swiftlite.data.text import expanded
from swiftlite.evaluation.aggregation import Evaluation, check_labelled, score_records
from swiftlite.evaluation.metrics import MetricLike, find_metrics
from swiftlite.templates.prompting import Prompting


def evaluate(
    engine: InferEngine | None,
    dataset: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    metrics: MetricLike | Iterable[MetricLike],
    config: RequestConfig | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    prompt_template: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    system: str | None = None,
    adapter_request: AdapterRequest | None = None,
    allowed_media_domains: Iterable[str] = (),
    allowed_local_media_path: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Scores with 95% intervals, and the rows. With no engine, `dataset` is a result file to score as it is."""
    found = find_metrics(metrics)
    allowed = _allowed(allowed_media_domains, allowed_local_media_path)
    if engine is None:
        if not isinstance(dataset, str | os.PathLike):
            raise checks.refusal("with no engine, dataset", "the path of a result file", dataset)
        options = (config, columns, prompt_template, split, encoding, system, adapter_request)
        if allowed != AllowedMedia() or any(option is not None for option in options):
            raise InvalidRequestError("with no engine nothing is generated, so there are no options but the metrics")
        return score_records(read_records(Path(dataset)), found, keep_rows=True)

    if not is_engine(engine):
        raise checks.refusal("engine", "what load_engine returns, or None", engine)
    if not isinstance(config := config or RequestConfig(temperature=0), RequestConfig):
        raise checks.refusal("config", "a RequestConfig", config)
    if config.n > (config.num_beams or 1) and amounts_to_greedy(config.temperature, config.top_k):
        raise InvalidRequestError(f"greedy samples are all equal, so n={config.n} needs a temperature above 0")
    template = None if prompt_template is None else PromptTemplate(prompt_template)
    reading = Reading(takes_train=False, repeats=False, template=template, encoding=encoding, allowed=allowed)
    if isinstance(dataset, str | os.PathLike):
        examples = Dataset.open([dataset], columns, split, reading)
    elif split is not None:
        raise InvalidRequestError("split chooses among a named dataset's parts, and these are rows")
    elif encoding is not None:
        raise InvalidRequestError(ONLY_FOR_TEXT)
    elif allowed != AllowedMedia():
        raise InvalidRequestError(ONLY_FOR_THE_HUB)
    else:
        examples = Dataset.of_rows(dataset, columns, reading)
    check_labelled(examples, found)
    needs_ids = any(metric.needs_ids for metric in found)
    runner = BatchRunner(engine, config, Prompting(system=system), adapter_request, records_ids=needs_ids)
    with contextlib.closing(runner.records(examples)) as records:
        return score_records(records, found, keep_rows=True, distinct=True)


def _allowed(hosts: Iterable[str], folder: object) -> AllowedMedia:
    if not isinstance(folder, str | os.PathLike | None):
        raise checks.refusal("allowed_local_media_path", "the path of a folder", folder)
    named = [hosts] if isinstance(hosts, str) else checks.many("allowed_media_domains", hosts)
    return AllowedMedia(tuple(named), None if folder is None else expanded(os.fspath(folder)))
