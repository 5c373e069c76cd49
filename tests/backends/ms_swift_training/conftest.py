import os
import sys

import pytest

from infer_engines.patching import patches


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test starts with ms-swift as it is installed."""
    monkeypatch.chdir(tmp_path)
    variables, before = os.environ, dict(os.environ)
    variables["MODELSCOPE_CACHE"] = str(tmp_path / "cache")
    yield tmp_path
    patches.revert("ms-swift")
    vars(patches.ms_swift.hooks).update(vars(patches.ms_swift.Hooks()))
    for name in [name for name in sys.modules if name.startswith("_swift_external_")]:
        del sys.modules[name]  # so that a plugin runs again
    os.environ = variables  # noqa: B003 (datasets puts a copy in its place)
    variables.clear()
    variables.update(before)
