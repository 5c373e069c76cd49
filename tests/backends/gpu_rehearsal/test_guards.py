"""Each way in which the GPU command must fail."""

import json
import time

import pytest
import torch

from infer_engines.backends.native.cpu.recorder import CpuRecorder
from tests.backends.triton_kernels import test_compiled, test_delta_rule_compiled
from tests.backends.triton_kernels.test_compiled import compiled  # noqa: F401
from tests.gpu import monitor, stages
from tests.gpu.support import Oracle
from tests.support import models
from tests.support.engines import probe, request, rollout

NO_GRAPH, NO_KERNEL = "no graph was replayed", "the attention kernel never ran"


@pytest.fixture(autouse=True)
def nothing_seen_yet():
    monitor.counts.clear()
    monitor.fallbacks.clear()


@pytest.fixture
def watched():
    with monitor.watching("cpu"):
        yield


def script(name, code, **options):
    """A stage that reports a measurement and a use of the fast path, and then runs the code."""
    records = [["measurements", {"step_ms": 1}], ["counts", {"graph_replays": 1, "attention_launches": 1}]]
    lines = "".join(f"{json.dumps(record)}\n" for record in records)
    start = f"import os, signal; open(os.environ['SWIFTLITE_TEST_RECORDS'], 'w', 1).write({lines!r})"
    return stages.Stage(name, ["-c", f"{start}; {code}"], **options)


def test_hung_and_crashed_stages_fail_and_the_rest_go_on(tmp_path):
    report = stages.Report(tmp_path, {})
    plan = [
        script("crashes", "os.kill(os.getpid(), signal.SIGKILL)"),
        script("beside it", "pass"),
        script("hangs", "signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.pause()", weight=1, alone=True),
        script("last", f"print(len(open({str(tmp_path / 'results.jsonl')!r}).readlines()), 'lines')", alone=True),
    ]
    stages.run(plan, "cpu", report, time.monotonic() + 300, jobs=2)

    _, *lines = (tmp_path / "results.jsonl").read_text().splitlines()
    results = {result["stage"]: result for result in map(json.loads, lines)}
    assert report.failed == ["crashes", "hangs"]
    assert results["crashes"]["problems"] == ["it exited with code -9"]
    assert results["crashes"]["measurements"] == [{"step_ms": 1}]
    assert "deadline" in results["hangs"]["problems"][0]
    assert "4 lines" in (tmp_path / "log.txt").read_text(), "the earlier results were not written as they came"


@pytest.mark.parametrize(
    ("options", "problems"),
    [
        ({}, []),
        ({"graphs": False}, [NO_GRAPH]),
        ({"kernels": False}, [NO_GRAPH, NO_KERNEL]),
        ({"backend": "transformers"}, [NO_GRAPH, NO_KERNEL]),
    ],
)
def test_right_answers_by_a_slower_path_fail(watched, load, options, problems):
    probe(load(models.small(), **options))
    assert stages.unused_paths(monitor.counts) == problems


def test_capture_that_fails_after_others_worked_is_noticed(watched, load, monkeypatch):
    def capture(self, step):
        raise RuntimeError("out of memory")

    probe(engine := load(models.small()))  # with graphs=True, the request itself would fail
    monitor.assert_no_fallback()
    monkeypatch.setattr(CpuRecorder, "capture", capture)
    engine.infer([request()], rollout(n=8))
    with pytest.raises(AssertionError, match=r"without graphs.*out of memory"):
        monitor.assert_no_fallback()


def test_fallback_to_generate_is_noticed(watched, load):
    (model := models.small())._supports_attention_backend = False
    load(model)
    with pytest.raises(AssertionError, match=r"model\.generate"):
        monitor.assert_no_fallback()


@pytest.mark.parametrize("compiled", [90], indirect=True)
def test_triton_launches_are_counted(compiled, threads, tmp_path):  # noqa: F811
    """This is also where that machine's Triton compiles the kernels for a GPU. The driver is a stand-in."""
    with monitor.watching("cuda"):
        threads.submit(test_compiled.test_prefill_and_decode, compiled, test_compiled.SHAPES[0], tmp_path).result()
    assert monitor.counts["attention_launches"] == [kernel.name for kernel in compiled].count("attend_kernel") > 0
    compiled.clear()
    with monitor.watching("cuda"):
        threads.submit(test_delta_rule_compiled.test_prefill_and_decode, compiled, 128, torch.bfloat16, False).result()
    assert monitor.counts["delta_rule_launches"] == len(compiled) > 0


def test_oracle_rejects_weights_that_have_fewer_bits(load):
    model = models.small().bfloat16()
    oracle, requests, config = Oracle(model), [request(100, seed) for seed in range(4)], rollout(n=2, max_tokens=32)
    engine = load(model, share_weights=False)
    oracle.assert_matches("right", engine.infer(requests, config))
    engine.update_weights({name: (t.view(torch.int16) & ~7).view(t.dtype) for name, t in model.state_dict().items()})
    with pytest.raises(AssertionError, match="mean error"):
        oracle.assert_matches("wrong", engine.infer(requests, config))
