"""Which way weights take to the workers. The devices are only names here."""

from types import SimpleNamespace

import pytest

from infer_engines.backends.vllm import loading


@pytest.mark.parametrize(
    ("kind", "index", "options", "transport"),
    [
        ("cuda", 0, {}, None),
        ("cuda", 0, {"tensor_parallel_size": 2}, "ipc"),
        ("cuda", 1, {"tensor_parallel_size": 2, "device_ids": [1, 2]}, "ipc"),
        ("cuda", 0, {"tensor_parallel_size": 2, "device_ids": [1, 2]}, "nccl"),
        ("cuda", 0, {"device_ids": ["GPU-5a1f"]}, "ipc"),
        ("npu", 0, {"device_ids": [1]}, "hccl"),
        ("npu", 0, {"tensor_parallel_size": 2}, None),
        ("cpu", None, {"tensor_parallel_size": 2}, None),
    ],
)
def test_choice_of_transport(kind, index, options, transport):
    checkpoint = SimpleNamespace(device=SimpleNamespace(type=kind, index=index))
    assert loading._transport(checkpoint, loading._executor(checkpoint, options), options) == transport
