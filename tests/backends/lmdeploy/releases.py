"""Several releases of LMDeploy in one environment: the Python files of each published wheel, one at a time."""

import contextlib
import importlib
import sys
import tempfile
from pathlib import Path

from infer_engines.patching import patches
from tests.backends.environments import wheel_source

# Both ends of each patch's range, and both sides of each change inside it.
BEFORE_UPDATE_PARAMS = ("0.7.0.post2", "0.7.1", "0.7.2", "0.8.0")
WITH_UPDATE_PARAMS = ("0.9.0", "0.10.0", "0.10.1", "0.10.2", "0.13.0")
WITH_PYTORCH_ENGINE = ("0.14.0", "0.18.0")
ALL = (*BEFORE_UPDATE_PARAMS, *WITH_UPDATE_PARAMS, *WITH_PYTORCH_ENGINE)


@contextlib.contextmanager
def installed(version):
    """Inside the block this release is the one that is imported, and the one that pip's metadata names."""
    with tempfile.TemporaryDirectory() as folder:
        metadata = Path(folder, f"lmdeploy-{version}.dist-info", "METADATA")
        metadata.parent.mkdir()
        metadata.write_text(f"Metadata-Version: 2.1\nName: lmdeploy\nVersion: {version}\n")
        path, others = sys.path.copy(), _take_modules()
        sys.path[:0] = [folder, str(wheel_source("lmdeploy", version))]
        importlib.invalidate_caches()
        try:
            yield
        finally:
            patches.revert("lmdeploy")
            _take_modules()
            sys.modules.update(others)
            sys.path[:] = path


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "lmdeploy"}
