"""The order of an engine's work and a trainer's. CUDA's streams are faked, and the work is done on the CPU."""

import contextlib
import threading

import pytest

from infer_engines import devices
from infer_engines.backends.native.attention.block_tables import BlockTables
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.vision import encoder
from infer_engines.backends.native.worker import ModelWorker
from infer_engines.models.local import LocalModel, LocalWriter
from swiftlite import InferRequest
from tests.support import models, oracle, vision
from tests.support.engines import ENDLESS, probe, request, rollout
from tests.support.memory import stub_memory


class Stream:
    def __init__(self):
        self.queued = []  # all its work so far, with that of other streams for which it has waited
        self.done = 0  # as far as the host knows

    def wait_stream(self, other):
        self.queued += [work for work in other.queued if work not in self.queued]

    def synchronize(self):
        self.done = len(self.queued)


class Streams:
    def __init__(self, monkeypatch):
        self.default, self.own, self._thread = Stream(), Stream(), threading.local()
        self.races = []
        monkeypatch.setattr(devices, "new_stream", lambda device: self.own)
        monkeypatch.setattr(devices, "current_stream", self.current)
        monkeypatch.setattr(devices, "on_stream", self.on_stream)
        for owner, name in [(ModelWorker, "execute"), (encoder, "_embed"), (KVCache, "allocate")]:
            monkeypatch.setattr(owner, name, self._queuing(getattr(owner, name)))
        for owner, name in [(LocalWriter, "write"), (LocalModel, "offload"), (KVCache, "free")]:
            monkeypatch.setattr(owner, name, self._racing(getattr(owner, name)))

    def current(self, device=None):
        return getattr(self._thread, "stream", self.default)

    @contextlib.contextmanager
    def on_stream(self, device, stream):
        before = self.current()
        self._thread.stream = stream or before
        try:
            yield
        finally:
            self._thread.stream = before

    def _queuing(self, function):
        def queuing(*arguments):
            self.current().queued.append(function.__name__)
            return function(*arguments)

        return queuing

    def _racing(self, function):
        def racing(*arguments, **options):
            if "execute" in self.own.queued[self.own.done :]:
                self.races.append(function.__name__)
            return function(*arguments, **options)

        return racing


@pytest.fixture
def parallel_kernels():
    """One thread will do here."""


@pytest.fixture
def streams(monkeypatch):
    streams = Streams(monkeypatch)
    yield streams
    assert streams.races == []


def test_private_copy_waits_for_the_trainer_only_at_updates_sleep_and_wake_up(streams, load):
    engine = load(models.small(), share_weights=False, overlap=True)
    streams.default.queued = []
    changes = [lambda: engine.update_weights(models.small(seed=1)), engine.sleep, engine.wake_up]
    for number, change in enumerate(changes):
        streams.default.queued.append(backward := f"backward {number}")
        if change != engine.wake_up:
            probe(engine)
        assert backward not in streams.own.queued
        change()
        assert backward in streams.own.queued
        assert streams.own.done == len(streams.own.queued)
    assert streams.default.queued == ["backward 0", "backward 1", "backward 2"]
    assert {"execute", "allocate"} <= {*streams.own.queued}


@pytest.mark.parametrize("in_flight", ["keep", "abort", "wait"])
def test_no_weight_is_written_under_a_pass(streams, load, in_flight):
    engine = load(models.small(), share_weights=False, overlap=True)
    next(stream := engine.stream(request(), rollout(max_tokens=20) if in_flight == "wait" else ENDLESS))
    engine.update_weights(other := models.small(seed=1), in_flight=in_flight)
    assert "execute" in streams.own.queued
    oracle.assert_matches(other, probe(engine))
    stream.close()


def test_sharing_engine_stays_on_the_trainers_stream_until_it_has_a_copy(streams, load):
    probe(engine := load(models.small(), overlap=True))
    assert ("execute" in streams.default.queued, streams.own.queued) == (True, [])
    engine.update_weights(models.small(seed=1))
    streams.default.queued = []
    probe(engine)
    assert (streams.default.queued, streams.own.queued[-1]) == ([], "execute")


def test_no_step_reads_block_tables_of_the_trainers_stream(streams, load, monkeypatch):
    """When they grow, torch would give their memory to the trainer while the step before still reads it."""
    owners, update = {}, BlockTables.update

    def watched(self, tables):
        starts = update(self, tables)
        assert owners.setdefault(self.on_device, streams.current()) is streams.current()
        return starts

    monkeypatch.setattr(BlockTables, "update", watched)
    probe(engine := load(models.small(), overlap=True))
    engine.update_weights(other := models.small(seed=1))
    oracle.assert_matches(other, probe(engine))
    assert {*owners.values()} == {streams.default, streams.own}


@pytest.mark.parametrize(("shared", "blocks"), [(True, 40), (False, 30)])
def test_gaps_between_a_trainers_tensors_are_free_only_on_its_stream(streams, load, monkeypatch, shared, blocks):
    engine = load(models.small(), share_weights=shared, max_model_len=128)
    room = 2 * engine.core.backend.native.worker.budget.block_bytes  # for each block, as it takes half
    stub_memory(monkeypatch, 40 * room)
    monkeypatch.setattr(devices, "fragmented_bytes", lambda device: 10 * room)
    engine.sleep()
    engine.wake_up()
    assert engine.stats().kv_blocks_total == blocks


def test_images_are_encoded_on_the_stream_that_reads_them(streams, load):
    model, processor = vision.tiny_vlm("llava")
    engine = load(model, tokenizer=processor, share_weights=False)
    engine.infer([InferRequest(vision.chat([vision.picture(), "What is this?"]))], rollout(max_tokens=1))
    assert streams.own.queued[-2:] == ["_embed", "execute"]
