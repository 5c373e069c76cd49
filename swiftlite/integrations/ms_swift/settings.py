"""Which engine ms-swift gets. It refuses flags that it does not know, so these reach its processes as variables."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.registry import backend_names

VARIABLES = {f"rollout_{name}": f"SWIFTLITE_ROLLOUT_{name.upper()}" for name in ("backend", "options", "url")}


@dataclass(frozen=True)
class RolloutSettings:
    backend: str
    options: dict[str, Any]  # of `load_engine`
    url: str | None

    @classmethod
    def read(cls) -> Self:
        backend, text, url = (os.environ.get(name) or None for name in VARIABLES.values())
        backend = backend or ("remote" if url else "native")
        checks.one_of("--rollout_backend", backend, choices=backend_names())
        if (backend == "remote") != bool(url):
            raise InvalidRequestError("--rollout_backend remote and --rollout_url, the server's address, go together")
        try:
            options = json.loads(text or "{}")
        except ValueError:
            options = None
        if not isinstance(options, dict):  # the text is not shown, since it may hold a server's key
            raise InvalidRequestError("""--rollout_options must be a JSON object, such as '{"max_num_seqs": 64}'""")
        if taken := options.keys() & {"model", "backend", "tokenizer"}:
            raise InvalidRequestError(f"--rollout_options cannot set {min(taken)}, which the other flags decide")
        return cls(backend, options, url)


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuses those of ms-swift's own that our engine cannot honour."""
    if arguments.get("use_vllm"):
        raise InvalidRequestError(
            "--use_vllm true and swiftlite's --rollout_backend or plugin each choose the engine: drop one of them"
        )
    if (kind := arguments.get("rlhf_type")) not in (None, "grpo", "gkd"):
        raise InvalidRequestError(f"swiftlite generates for --rlhf_type grpo and gkd, and not for {kind}")
    for name, (usual, remedy) in _FIXED.items():
        if (value := arguments.get(name)) and value != usual:
            shown = " ".join(value) if isinstance(value, list) else value
            raise InvalidRequestError(f"--{name} {shown} does not go with swiftlite's engine: {remedy}")


_FIXED = {
    "sampler_engine": ("transformers", "drop it, since --rollout_backend chooses the engine"),
    "sampler_type": ("sample", "it asks an API for its answers, so drop --rollout_backend"),
    "vllm_mode": (None, "drop it, since --rollout_backend chooses the engine"),
    "vllm_server_host": (None, "drop it, and give the address of a `swiftlite deploy` as --rollout_url"),
    "vllm_server_base_url": (None, "drop it, and give the address of a `swiftlite deploy` as --rollout_url"),
    "engine_kwargs": (None, "use --rollout_options"),
    "completion_length_limit_scope": ("per_round", "--max_completion_length limits each turn"),
    "structured_outputs_regex": (None, "it would not be applied"),
    "use_ray": (False, "ms-swift's workers would not get the engine"),
}
