"""What `replicas=` refuses before it needs Ray, and the options that replicas must agree on."""

import pytest

from infer_engines import devices
from swiftlite import InvalidRequestError, UnsupportedError, load_engine
from tests.support import drafts
from tests.support.engines import request, rollout


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"replicas": 0}, InvalidRequestError, "replicas"),
        ({"ray_options": {}}, InvalidRequestError, "need replicas"),
        ({"replicas": 2, "backend": "remote"}, UnsupportedError, "--replicas"),
        ({"replicas": 2, "device": "cuda:1"}, UnsupportedError, "Ray picks"),
        ({"replicas": 2, "share_weights": True}, UnsupportedError, "share_weights"),
        ({"replicas": 2, "ray_options": {"max_restarts": 1}}, UnsupportedError, "max_restarts"),
        ({"replicas": 2, "backend": "vllm", "device_ids": [2, 3]}, InvalidRequestError, r"list \[0, 1\]"),
        ({"replicas": 2, "backend": "xllm", "devices": "npu:1"}, InvalidRequestError, r"list \[0\]"),
    ],
)
def test_refusals(checkpoint, options, kind, cause):
    with pytest.raises(kind, match=cause):
        load_engine(checkpoint, **options)


def test_replicas_give_the_same_bits_and_add_up_their_drafts(start, executor, monkeypatch):
    drafts.force(monkeypatch)
    engine = start(deterministic=True, draft_model="self", kernels=None)
    config = rollout(max_tokens=12)
    [alone] = engine.infer([request()], config)
    together = engine.infer([request(30, seed=1), request()], [config] * 2)
    assert together[1].choices == alone.choices
    each = [thread.worker.stats() for thread in executor.started]
    assert all(stats.accepted_tokens for stats in each)
    accepted, drafted = (sum(getattr(stats, name) for stats in each) for name in ("accepted_tokens", "draft_tokens"))
    assert engine.stats().acceptance_rate == accepted / drafted


def test_deterministic_replicas_must_round_alike(start, monkeypatch):
    kinds = iter(["a CPU with AVX2", "a CPU with AVX512"])
    monkeypatch.setattr(devices, "model_name", lambda device: next(kinds))
    with pytest.raises(UnsupportedError, match=r"deterministic=True.*AVX.*AVX"):
        start(deterministic=True, kernels=None)
