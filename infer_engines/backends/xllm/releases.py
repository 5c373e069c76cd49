"""Whether xLLM is installed. Imports nothing of xLLM's."""

import importlib.util
from pathlib import Path

from infer_engines.backends.external.releases import Releases
from infer_engines.errors import BackendUnavailableError
from infer_engines.patching import patches


class _FromSource(Releases):
    """Its version number says little: a tree that is newer than 0.10.0 calls itself 0.9.0."""

    def require(self) -> str:
        if (spec := importlib.util.find_spec(self.package)) is None:
            raise self.unavailable("xLLM is not installed")
        if not any(Path(place, "pybind", "llm.py").is_file() for place in spec.submodule_search_locations or ()):
            raise self.unavailable(
                "the installed xllm is another package, such as the unrelated one on PyPI. Run `pip uninstall xllm`"
            )
        return patches.patch.installed_version(self.package) or "of no stated version"

    def unavailable(self, reason: str) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"the xllm backend is not available: {reason}. Build 0.10.0 or later from "
            "https://github.com/jd-opensource/xllm, since it is not on PyPI"
        )


RELEASES = _FromSource("xllm", (">=0.10",))
