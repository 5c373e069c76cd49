"""Text generation for fine-tuning. Importing this package loads neither torch nor transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from infer_engines import __version__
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

if TYPE_CHECKING:
    from infer_engines.weights.sources import gather_weights
    from swiftlite import rollout
    from swiftlite.evaluation.evaluate import evaluate
    from swiftlite.integrations.attach import attach
    from swiftlite.rollout.parity import check_parity

_LAZY = {
    "attach": "swiftlite.integrations.attach",
    "check_parity": "swiftlite.rollout.parity",
    "evaluate": "swiftlite.evaluation.evaluate",
    "gather_weights": "infer_engines.weights.sources",
}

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
    "__version__",
    "attach",
    "check_parity",
    "evaluate",
    "gather_weights",
    "load_engine",
    "rollout",
]


def __getattr__(name: str) -> Any:
    if name == "rollout":
        return importlib.import_module("swiftlite.rollout")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
