"""Our `patches` package, also where a user's own `patches.py` has taken the name."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from infer_engines.logs import Notices

__all__ = ["apply_inherited", "patches", "warn_if_untested"]

_OURS = Path(__file__).resolve().parent.parent / "patches" / "__init__.py"
_ALIAS = "_swiftlite_patches"
_NOTICES = Notices()


def _load() -> ModuleType:
    if "patches" in sys.modules:
        found = getattr(sys.modules["patches"], "__file__", None)
    else:
        found = getattr(importlib.util.find_spec("patches"), "origin", None)
    if found and Path(found).resolve() == _OURS:
        return importlib.import_module("patches")
    spec = importlib.util.spec_from_file_location(_ALIAS, _OURS)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import patches
else:
    patches = _load()


def apply_inherited() -> None:
    """vLLM calls this in each of its processes, as a plugin. It does nothing unless the parent applied patches."""
    patches.apply_inherited()


def warn_if_untested(package: str, tested: str) -> None:
    """Once for a library whose private names we use."""
    version = patches.patch.installed_version(package)
    if version and not patches.patch.in_range(version, tested):
        _NOTICES.log(
            f"swiftlite is tested with {package}{tested}, and this is {version}. Check its results with check_parity, "
            f"or run `pip install '{package}{tested}'`."
        )
