"""Many aborts, and a fork in the middle of a call."""

import asyncio
import itertools
import os
import signal
import sys

import pytest

from swiftlite import EngineError, rollout
from tests.backends.remote.conftest import word_tokenizer
from tests.support import models
from tests.support.engines import ENDLESS, PATIENCE, load_of, paused, request
from tests.support.engines import rollout as config


@pytest.fixture
def engine(load):
    return load(models.small(), tokenizer=word_tokenizer(), share_weights=False, kernels=False)


def test_abort_by_id_costs_the_same_among_any_number_of_requests(engine):
    def lines_of_an_abort(count):
        lines, thread = itertools.count(), engine.core.loop.thread

        def trace(frame, event, _):
            if frame.f_code.co_filename.endswith("loop.py") and frame.f_code.co_name != "_step":
                next(lines)
                return trace
            return None

        with paused(engine, "keep"):
            streams = [engine.stream(request(3, request_id=str(number)), ENDLESS) for number in range(count)]
            thread.call(lambda: sys.settrace(trace))
            engine.abort("0")
            thread.call(lambda: sys.settrace(None))
            assert load_of(engine) == len(streams) - 1
            engine.abort()
        return next(lines)

    few = lines_of_an_abort(2)
    assert lines_of_an_abort(300) < few + 100


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_what_the_parent_opened_raises_in_a_forked_process(engine):
    configs = [config(max_tokens=1), ENDLESS]
    stream, responses = engine.stream(request(), ENDLESS), engine.infer_iter([request()] * 2, configs)
    batches = rollout.stream_batches(engine, itertools.repeat(request()), configs[0], groups=1)
    awaited = engine.stream_async(request(), ENDLESS)
    next(stream), next(responses), next(batches)

    async def read():
        return [chunk async for chunk in awaited]

    if not (child := os.fork()):
        try:
            signal.alarm(PATIENCE)
            for call in (lambda: [*stream], lambda: [*responses], lambda: next(batches), lambda: asyncio.run(read())):
                with pytest.raises(EngineError, match="forked"):
                    call()
            engine.core.loop.on_optimizer_step(is_stepping=True)  # the parent's requests are not its concern
            engine.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(next(batches)) == 1
    batches.close()
