"""ms-swift's inference names, so that a script changes only its import line. Importing this does not load torch."""

from infer_engines.requests import AdapterRequest
from swiftlite.compat.backends import (
    LmdeployEngine,
    PtEngine,
    SglangEngine,
    TransformersEngine,
    VllmEngine,
    patch_lmdeploy,
    patch_npu_vllm,
    patch_vllm_memory_leak,
    patch_vllm_triton_device_guard,
)
from swiftlite.compat.engine import InferEngine
from swiftlite.compat.requests import InferRequest, RequestConfig, prepare_generation_config
from swiftlite.compat.responses import InferStats
from swiftlite.compat.template import InferStreamer, LogitsStreamer, TokensIteratorStreamer, get_template

__all__ = [
    "AdapterRequest",
    "InferEngine",
    "InferRequest",
    "InferStats",
    "InferStreamer",
    "LmdeployEngine",
    "LogitsStreamer",
    "PtEngine",
    "RequestConfig",
    "SglangEngine",
    "TokensIteratorStreamer",
    "TransformersEngine",
    "VllmEngine",
    "get_template",
    "patch_lmdeploy",
    "patch_npu_vllm",
    "patch_vllm_memory_leak",
    "patch_vllm_triton_device_guard",
    "prepare_generation_config",
]
