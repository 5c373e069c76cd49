"""Text generation for fine-tuning. Importing this package loads neither torch nor transformers."""

from infer_engines.errors import (
    BackendUnavailableError,
    EngineError,
    InvalidRequestError,
    SwiftliteError,
    UnsupportedError,
    WeightSyncError,
)
from infer_engines.protocol import Capability, InferEngine, SyncReport
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig
from infer_engines.responses import InferChunk, InferResponse

__all__ = [
    "AdapterRequest",
    "BackendUnavailableError",
    "Capability",
    "EngineError",
    "InferChunk",
    "InferEngine",
    "InferRequest",
    "InferResponse",
    "InvalidRequestError",
    "RequestConfig",
    "SwiftliteError",
    "SyncReport",
    "UnsupportedError",
    "WeightSyncError",
    "load_engine",
]
