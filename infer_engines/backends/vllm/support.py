"""The releases of vLLM that the backend runs on."""

from infer_engines.backends.external.releases import Releases

LEGACY = ">=0.7.3,<0.7.4"
RELEASES = Releases("vllm", (LEGACY, ">=0.18"), tested="<0.37")
