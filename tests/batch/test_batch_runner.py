"""Whose fault an error is. Hooks on a live module plant the faults."""

import itertools
import statistics

import pytest

from swiftlite import EngineError, RequestConfig, UnsupportedError
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.data.dataset import Dataset
from swiftlite.templates.prompting import Prompting
from tests.support import models
from tests.support.files import SUMS, chat
from tests.support.tools import PIECES, TOOLS, caller

CONFIG = RequestConfig(max_tokens=4, temperature=1, seed=1)


@pytest.fixture
def answer(load):
    def answer(fails=lambda ids: False, **prompting):
        def hook(_, inputs):
            if fails(inputs[0].flatten().tolist()):
                raise RuntimeError("planted")

        model = models.tiny()
        engine = load(model, max_num_seqs=2)
        model.model.embed_tokens.register_forward_pre_hook(hook)
        return BatchRunner(engine, CONFIG, Prompting(**prompting)).records(Dataset.of_rows(SUMS))

    return answer


def test_passing_fault_costs_no_row(answer):
    passes = itertools.count()
    assert list(answer(lambda _: next(passes) == 6)) == list(answer())


def test_row_that_breaks_the_model_fails_alone(answer):
    [three] = models.encode("3")
    records, clean = list(answer(lambda ids: three in ids)), list(answer())
    assert "planted" in records.pop(3)["error"]
    assert records == clean[:3] + clean[4:]


def test_broken_engine_stops_the_job_and_blames_no_row(answer):
    passes, records = itertools.count(), []
    with pytest.raises(EngineError, match="planted"):
        records.extend(answer(lambda _: next(passes) > 6))
    assert [record["row"] for record in records if "error" not in record] == list(range(len(records))) != []


def test_setting_that_fails_every_row_is_no_rows_fault(answer):
    with pytest.raises(UnsupportedError, match="enable_thinking"):
        next(answer(enable_thinking=True))


def test_engine_is_kept_full(load):
    model, batches = models.tiny(), []
    engine = load(model, max_num_seqs=8)
    model.lm_head.register_forward_hook(lambda _, inputs, logits: batches.append(logits.shape[-2]))
    runner = BatchRunner(engine, RequestConfig(max_tokens=30, ignore_eos=True), Prompting())
    assert len(list(runner.records(Dataset.of_rows(SUMS * 4)))) == 24
    assert statistics.median(batches) == 8


def test_batch_lines_own_settings_win(load):
    bodies = [{"max_tokens": 2}, {}, {"seed": 5}, {"seed": 5}, {"response_format": {"type": "json_object"}}]
    lines = [{"custom_id": str(at), "body": {"messages": chat("Q"), **body}} for at, body in enumerate(bodies)]
    runner = BatchRunner(load(models.tiny()), CONFIG, Prompting())
    short, plain, seeded, again, constrained = runner.records(Dataset.of_rows(lines))
    assert (short["custom_id"], short["usage"]["completion_tokens"], plain["usage"]["completion_tokens"]) == ("0", 2, 4)
    assert plain["response"] != seeded["response"] == again["response"]
    assert constrained["response"].startswith("{")


def test_tool_calls_stay_in_the_response(load):
    model, tokenizer = caller()
    runner = BatchRunner(load(model, tokenizer=tokenizer), RequestConfig(), Prompting())
    [record] = runner.records(Dataset.of_rows([{"query": "Rain?", "tools": TOOLS}]))
    assert record["response"] == "".join(PIECES)
