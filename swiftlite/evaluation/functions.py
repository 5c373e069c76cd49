"""A user's function as a metric: one of `(response, label)` or a reward function of TRL's, plain or async."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from numbers import Real
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from swiftlite.batch.results import Record, columns_of, prompt_of, samples_of, whole_response_of
from swiftlite.data.columns import LABEL_NAMES
from swiftlite.evaluation.scoring import Metric, SampleScores, spelled

_OF_A_REWARD = {"prompts", "completions", "completion_ids"}


def metric_of(name: str, function: Callable[..., Any]) -> Metric:
    try:
        signature = inspect.signature(function)
        if _is_a_reward(signature):
            return _of_reward(name, function, signature.parameters)
        takes_row = "row" in signature.parameters
        signature.bind("", "", **{"row": {}} if takes_row else {})
    except (TypeError, ValueError):
        raise InvalidRequestError(
            f"the metric {name} must take (response, label) or (response, label, row), or TRL's (completions, **kwargs)"
        ) from None

    def call(record: Record) -> list[Any]:
        row = {"row": record} if takes_row else {}
        return [function(whole_response_of(sample), record.get("labels"), **row) for sample in samples_of(record)]

    def read(results: list[Any], record: Record) -> list[SampleScores]:
        return [_numbers(name, result) for result in results]

    return Metric(name, _scorer(name, call, read), needs_label=not takes_row)


def _is_a_reward(signature: inspect.Signature) -> bool:
    """Unlike `judge(response, label, prompts=PROMPTS)`."""
    parameters = enumerate(signature.parameters.values())
    return any(each.name in _OF_A_REWARD and (at < 2 or each.default is each.empty) for at, each in parameters)


def _of_reward(name: str, function: Callable[..., Any], parameters: Mapping[str, inspect.Parameter]) -> Metric:
    """It is called once for each row, with that row's samples as its batch."""
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    required = [
        key
        for key, each in parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    label_names = [key for key in parameters if key in LABEL_NAMES]
    annotation = str(parameters["completions"].annotation) if "completions" in parameters else ""
    takes_text = annotation.lower().endswith(("list[str]", "sequence[str]"))

    def call(record: Record) -> list[Any]:
        given = _reward_arguments(record, label_names, takes_text=takes_text)
        if missing := [key for key in required if key not in given]:
            hint = "only a job that ran with this metric or with --logprobs records them"
            hint = hint if missing[0] == "completion_ids" else "the row has no such column"
            raise _MissingArgumentError(f"the metric {name} takes {missing[0]}, and {hint}")
        return [function(**{key: value for key, value in given.items() if takes_any or key in parameters})]

    def read(results: list[Any], record: Record) -> list[SampleScores]:
        rewards = _plain(results[0])
        if not isinstance(rewards, list | tuple) or len(rewards) != len(samples_of(record)):
            raise checks.refusal(f"what the metric {name} returns", "a list with a reward for each completion", rewards)
        return [{name: None} if _is_skipped(_plain(reward)) else _numbers(name, reward) for reward in rewards]

    needs_label = not set(label_names).isdisjoint(required)
    return Metric(name, _scorer(name, call, read), needs_label=needs_label, needs_ids="completion_ids" in parameters)


def _reward_arguments(record: Record, label_names: list[str], *, takes_text: bool) -> dict[str, Any]:
    samples, prompt, label = samples_of(record), prompt_of(record), record.get("labels")
    # The reference's column became `labels`, whatever its name was. TRL's own functions parse `solution` as text.
    cells = dict.fromkeys(["answer", *label_names], label)
    cells["solution"] = spelled(label) if isinstance(label, Real) else label
    cells |= columns_of(record)
    cells["prompts"] = prompt[-1].get("content") if takes_text and prompt else prompt
    given: dict[str, Any] = {key: [cell] * len(samples) for key, cell in cells.items()}
    texts = list(map(whole_response_of, samples))
    given["completions"] = texts if takes_text else [[{"role": "assistant", "content": text}] for text in texts]
    if None not in (ids := list(map(_ids_of, samples))):
        given["completion_ids"] = ids
    return given | {"trainer_state": None, "log_extra": _ignore, "log_metric": _ignore}


def _ids_of(sample: dict[str, Any]) -> Any:
    with contextlib.suppress(KeyError, TypeError):
        return sample.get("completion_ids") or [entry["token_id"] for entry in sample["logprobs"]["content"]]
    return None


def _ignore(*arguments: object, **options: object) -> None:
    """There is no trainer to log to."""


class _MissingArgumentError(InvalidRequestError):
    pass


def _scorer(
    name: str, call: Callable[[Record], list[Any]], read: Callable[[list[Any], Record], list[SampleScores]]
) -> Callable[[Record], list[SampleScores] | Awaitable[list[SampleScores]]]:
    async def awaited(results: list[Any], record: Record) -> list[SampleScores]:
        with _blaming(name):
            results = await asyncio.gather(*map(_value_of, results))
        return read(results, record)

    def score(record: Record) -> list[SampleScores] | Awaitable[list[SampleScores]]:
        with _blaming(name):
            results = call(record)
        return awaited(results, record) if any(map(inspect.isawaitable, results)) else read(results, record)

    return score


async def _value_of(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except _MissingArgumentError as error:
        raise InvalidRequestError(str(error)) from None
    except Exception as error:
        raise InvalidRequestError(f"the metric {name} raised {type(error).__name__}: {error}") from error


def _numbers(name: str, result: Any) -> SampleScores:
    named = result if isinstance(result, Mapping) else {name: result}
    values = {str(key): _plain(value) for key, value in named.items()}
    if not (values and all(isinstance(value, Real) and math.isfinite(value) for value in values.values())):
        raise checks.refusal(f"what the metric {name} returns", "a finite number or a dict of them", result)
    return {key: float(value) for key, value in values.items()}


def _is_skipped(reward: object) -> bool:
    return reward is None or (isinstance(reward, float) and math.isnan(reward))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
