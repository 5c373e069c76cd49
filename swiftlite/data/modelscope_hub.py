"""Downloads from ModelScope, the hub that ms-swift uses by default. What comes back is an ordinary folder."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError, UnsupportedError

# The same weights for other runtimes, and a trainer's state.
_NOT_LOADED = ["*.gguf", "*.onnx", "onnx/*", "*.msgpack", "*.h5", "*.ot", "*.pt", "*.pth", "*.zip", "consolidated*"]


def download_model(name: str, revision: str | None = None) -> Path:
    revision = None if revision == "main" else revision  # its default branch is master
    return _download(name, "model", revision=revision, ignore_patterns=_NOT_LOADED)


def download_dataset(name: str) -> Path:
    return _download(name, "dataset")


def _download(name: str, kind: str, **options: Any) -> Path:
    with contextlib.redirect_stdout(sys.stderr):  # some releases print there, where a command's answers go
        try:
            from modelscope import snapshot_download
        except ImportError as error:
            raise UnsupportedError(
                f"taking {name} from ModelScope needs the modelscope extra, "
                f"pip install 'swiftlite[modelscope]': {error}"
            ) from None
        try:
            return Path(snapshot_download(name, repo_type=kind, **options))
        except Exception as error:  # it and its HTTP library each have errors of their own
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            raise InvalidRequestError(
                f"{name!r} is not a folder, and ModelScope gave no such {kind} ({reason})"
            ) from error
