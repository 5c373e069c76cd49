"""What a result file says of one row: ms-swift's fields, then ours, then the row's own columns."""

from dataclasses import asdict
from typing import Any

from infer_engines.responses import Choice, InferResponse
from swiftlite.data.examples import Example
from swiftlite.templates.prompting import Prompting

Record = dict[str, Any]

STAMP = "swiftlite"  # the field that says which job wrote a record

_SOMETIMES = ("samples", "error", "dataset", "scores", STAMP)


def answered(row: int, example: Example, response: InferResponse, prompting: Prompting) -> Record:
    samples = [_sample(choice, example, prompting) for choice in response.choices]
    usage = asdict(response.usage)
    del usage["cached_tokens"]  # it depends on what ran before, so a resumed job would differ
    return _record(row, example, samples[0], usage, {"samples": samples} if len(samples) > 1 else {})


def failed(row: int, example: Example, cause: object) -> Record:
    nothing = {"response": None, "logprobs": None, "finish_reason": None}
    return _record(row, example, nothing, None, {"error": f"{example.place}: {cause}"})


def samples_of(record: Record) -> list[dict[str, Any]]:
    return record.get("samples") or [record]


def _sample(choice: Choice, example: Example, prompting: Prompting) -> dict[str, Any]:
    return {
        "response": prompting.answer(choice.text, example.template_options),
        "logprobs": choice.logprobs and asdict(choice.logprobs),
        "finish_reason": choice.finish_reason,
    }


def _record(row: int, example: Example, sample: dict[str, Any], usage: object, more: dict[str, Any]) -> Record:
    answer = [] if sample["response"] is None else [{"role": "assistant", "content": sample["response"]}]
    record = {
        "row": row,
        "response": sample["response"],
        "labels": example.label,
        "logprobs": sample["logprobs"],
        "messages": [*example.messages, *answer],
        "finish_reason": sample["finish_reason"],
        "usage": usage,
        **more,
        **({"dataset": example.dataset} if example.dataset else {}),
    }
    for name, value in example.columns.items():
        while name in record or name in _SOMETIMES:
            name = f"dataset_{name}"
        record[name] = value
    return record
