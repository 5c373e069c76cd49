"""A pytest plugin that watches which path the engine takes, and tells `stages` of each finding as it is made."""

import contextlib
import faulthandler
import json
import logging
import os
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch

from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.recorder import CpuRecorder
from infer_engines.backends.native.cpu.recurrent import RecurrentKernels
from infer_engines.backends.native.cuda.recorder import CudaRecorder
from infer_engines.backends.native.graphs.runner import GraphRunner

DEVICE = os.environ.get("SWIFTLITE_TEST_DEVICE", "cuda")

counts = Counter()
fallbacks = []  # what the engine has logged of them during the current test


def record(kind, value):
    if path := os.environ.get("SWIFTLITE_TEST_RECORDS"):
        with Path(path).open("a") as file:
            print(json.dumps([kind, value]), file=file)


def measured(what, **figures):
    record("measurements", {"what": what} | {name: float(f"{value:.4g}") for name, value in figures.items()})


def _counted(name, function):
    def call(*arguments, **options):
        # The self-test at load runs on the caller's thread, and says nothing of how requests are served.
        counts[name] += threading.current_thread() is not threading.main_thread()
        return function(*arguments, **options)

    return call


def _run_counting_decodes(runner, view, spans, *arguments, run=GraphRunner.run):
    before, logits = counts["graph_replays"], run(runner, view, spans, *arguments)
    counts["decode_replays"] += counts["graph_replays"] > before and all(span.end - span.start == 1 for span in spans)
    return logits


class _FallbackHandler(logging.Handler):
    def emit(self, entry):
        if "which is slower" in (message := entry.getMessage()) and not message.startswith("Beam search"):
            fallbacks.append(message)


@contextlib.contextmanager
def watching(device):
    if device == "cpu":
        recorder, attention, delta_rule = CpuRecorder, (Kernels, "attend"), (RecurrentKernels, "delta_rule_")
    else:
        from infer_engines.backends.native.cuda.attention import attend_kernel
        from infer_engines.backends.native.cuda.delta_rule import delta_rule_kernel

        recorder, attention, delta_rule = CudaRecorder, (attend_kernel, "run"), (delta_rule_kernel, "run")
    capture = _counted("graph_captures", recorder.capture)
    logger = logging.getLogger("swiftlite")
    logger.setLevel(logging.INFO)  # at which a CPU reports its fallbacks
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "capture", lambda *arguments: _counted("graph_replays", capture(*arguments)))
        patch.setattr(recorder, "largest_batch", CudaRecorder.largest_batch)
        patch.setattr(recorder, "largest_mixed_step", CudaRecorder.largest_mixed_step)
        patch.setattr(GraphRunner, "run", _run_counting_decodes)
        patch.setattr(*attention, _counted("attention_launches", getattr(*attention)))
        patch.setattr(*delta_rule, _counted("delta_rule_launches", getattr(*delta_rule)))
        patch.setattr(logger, "handlers", [*logger.handlers, _FallbackHandler()])
        yield


def assert_no_fallback():
    found, fallbacks[:] = [*fallbacks], []
    assert not found, f"the engine left the fast path: {' '.join(found)}"


@pytest.fixture(scope="session", autouse=True)
def watched():
    faulthandler.register(signal.SIGTERM, chain=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would slow transformers down
    with watching(DEVICE):
        yield
    record("counts", counts)


@pytest.fixture(autouse=True)
def stays_on_the_fast_path():
    yield
    assert_no_fallback()


def pytest_runtest_logreport(report):
    """At once, since a stage that crashes later never prints its summary."""
    if report.failed:
        print(f"\n{report.longreprtext}")
        record("problems", f"{report.nodeid} failed")


pytest_collectreport = pytest_runtest_logreport
