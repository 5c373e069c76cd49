"""The wheels that are read: the first and the last of each range that our source names, the latest included."""

from tests.backends.contracts import Source

LEGACY = "0.7.3"
RECENT = ["0.18.0", "0.22.1", "0.23.0", "0.28.0", "0.33.0", "0.35.0", "0.36.0"]
VLLM = [LEGACY, "0.8.0", *RECENT]
# Each with the nearest vLLM above. From 0.27 to 0.30 vllm-ascend has published no wheels.
ASCEND = {
    "0.18.0": "0.18.0",
    "0.22.1rc1": "0.22.1",
    "0.23.0": "0.23.0",
    "0.24.0rc1": "0.23.0",
    "0.25.1rc1": "0.23.0",
    "0.26.0rc1": "0.23.0",
    "0.35.0rc1": "0.35.0",
}


def vllm(version):
    return Source.of("vllm", version)


def ascend(version):
    return Source.of("vllm-ascend", version).over("vllm", ASCEND[version])
