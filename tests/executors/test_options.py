"""What `replicas=` refuses before it needs Ray."""

import pytest

from swiftlite import InvalidRequestError, UnsupportedError, load_engine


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
