"""Rollouts of one answer each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from infer_engines.protocol import InferEngine
from infer_engines.requests import AdapterRequest, RequestConfig, RequestLike
from swiftlite.rollout.batches import RolloutBatch, Row, collate
from swiftlite.rollout.images import images_in, with_images_read
from swiftlite.rollout.inputs import as_requests, config_for_step


def generate(
    engine: InferEngine,
    prompts: Iterable[RequestLike | Sequence[Mapping[str, Any]]],
    config: RequestConfig | None = None,
    *,
    step: int = 0,
    adapter_request: AdapterRequest | None = None,
) -> RolloutBatch:
    """`config.n` samples of each prompt. `config.seed` is the run's: the noise differs by seed, rank and step."""
    config = config_for_step(config, step)
    requests = with_images_read(engine, as_requests(prompts))
    responses = engine.infer(requests, config, adapter_request=adapter_request)
    rows = [
        Row(group, response.prompt_token_ids, images_in(requests[group])).add_sampled(choice)
        for group, response in enumerate(responses)
        for choice in response.choices
    ]
    return collate(engine, config, rows)
