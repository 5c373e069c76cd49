"""The caller's process never meets xLLM."""

import signal
import subprocess
import sys

import psutil
import pytest

from swiftlite import EngineError, load_engine
from tests.support import models, oracle
from tests.support.engines import load_of, request, rollout, wait_until


@pytest.mark.parametrize("ending", ["close", "signal"])
def test_caller_and_its_children_outlive_the_engine(reference, monkeypatch, threads, ending):
    for name in [name for name in sys.modules if name.startswith("xllm")]:
        monkeypatch.delitem(sys.modules, name)
    handlers = [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))]
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as loader:
        before = set(psutil.Process().children())
        with load_engine(reference, "xllm", tokenizer=models.smol_tokenizer()) as engine:
            [child] = set(psutil.Process().children()) - before
            oracle.assert_matches(reference, engine.infer([request()], rollout(seed=None)))
            call = threads.submit(engine.infer, [request()], rollout(seed=None, max_tokens=4000))
            wait_until(lambda: load_of(engine))
            if ending == "signal":
                child.terminate()  # as `LLM.finish` does, and xLLM's handler then exits
                with pytest.raises(EngineError, match="has ended"):
                    call.result()
        if ending == "close":
            assert call.result()[0].choices[0].finish_reason == "abort"
        assert not child.is_running()
        assert loader.poll() is None
        loader.communicate(b"\n")
    assert [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))] == handlers
    assert not {"xllm", "xllm_export"} & sys.modules.keys()
